// Rectified Adam (Liu and others, 2020), as in torch.optim.RAdam.

#define HWY_TARGET_INCLUDE "server/optim/radam.cc"
#include "server/optim/optimizer-inl.h"

HWY_BEFORE_NAMESPACE();
namespace stepwell::optim::HWY_NAMESPACE {
namespace {

// The factor on the adaptive step. It is 0 while too few gradients have been seen to take one.
double Rectification(double beta2, uint64_t steps) {
  const double correction = BiasCorrection(beta2, steps);
  const double limit = 2 / (1 - beta2) - 1;
  const double length = limit - 2 * static_cast<double>(steps) * Power(beta2, steps) / correction;
  if (length <= 5) return 0;
  return std::sqrt(correction * (length - 4) * (length - 2) * limit /
                   ((limit - 4) * (limit - 2) * length));
}

bool Step(const v1::RAdam& options, const ChunkStep& step) {
  const double decoupled = options.decoupled_weight_decay() ? options.weight_decay() : 0;
  const Objective objective(options.maximize(), options.weight_decay() - decoupled);
  const MovingAverage first(options.beta1());
  const MovingAverage second(options.beta2());
  const double rectification = Rectification(options.beta2(), step.state.steps);
  const bool adapts = rectification > 0;
  const auto step_size = static_cast<float>(step.lr * (adapts ? rectification : 1) /
                                            BiasCorrection(options.beta1(), step.state.steps));
  const auto eps = static_cast<float>(options.eps());
  const auto shrink = static_cast<float>(1 - step.lr * decoupled);
  float* exp_avg = step.slot("exp_avg");
  float* exp_avg_sq = step.slot("exp_avg_sq");

  return ApplyRule(step, [=](auto slots, auto p, auto g) HWY_ATTR {
    g = objective.Gradient(p, g);
    const auto m = first.Of(slots.Load(exp_avg), g);
    const auto v = second.OfSquare(slots.Load(exp_avg_sq), g);
    slots.Store(exp_avg, m);
    slots.Store(exp_avg_sq, v);
    return shrink * p - step_size * (adapts ? m / (hn::Sqrt(v) + eps) : m);
  });
}

OptimizerOr Make(const v1::RAdam& options) {
  RETURN_IF_ERROR(CheckOptions(options));
  return WithKernel(options, {Step, {{"exp_avg"}, {"exp_avg_sq"}}});
}

}  // namespace
}  // namespace stepwell::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

STEPWELL_EXPORT_OPTIMIZER(v1::RAdam);
