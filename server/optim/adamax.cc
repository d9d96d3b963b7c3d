// Adam with the infinity norm (Kingma and Ba, 2015), as in torch.optim.Adamax.

#define HWY_TARGET_INCLUDE "server/optim/adamax.cc"
#include "server/optim/optimizer-inl.h"

HWY_BEFORE_NAMESPACE();
namespace stepwell::optim::HWY_NAMESPACE {
namespace {

bool Step(const v1::Adamax& options, const ChunkStep& step) {
  const Objective objective(options.maximize(), options.weight_decay());
  const MovingAverage first(options.beta1());
  const auto decay = static_cast<float>(options.beta2());
  const auto step_size =
      static_cast<float>(step.lr / BiasCorrection(options.beta1(), step.state.steps));
  const auto eps = static_cast<float>(options.eps());
  float* exp_avg = step.slot("exp_avg");
  float* exp_inf = step.slot("exp_inf");

  return ApplyRule(step, [=](auto slots, auto p, auto g) HWY_ATTR {
    g = objective.Gradient(p, g);
    const auto m = first.Of(slots.Load(exp_avg), g);
    const auto norm = AtLeast(hn::Abs(g) + eps, decay * slots.Load(exp_inf));
    slots.Store(exp_avg, m);
    slots.Store(exp_inf, norm);
    return p - step_size * m / norm;
  });
}

OptimizerOr Make(const v1::Adamax& options) {
  RETURN_IF_ERROR(CheckOptions(options));
  return WithKernel(options, {Step, {{"exp_avg"}, {"exp_inf"}}});
}

}  // namespace
}  // namespace stepwell::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

STEPWELL_EXPORT_OPTIMIZER(v1::Adamax);
