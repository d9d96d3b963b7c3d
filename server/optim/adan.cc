// Adaptive Nesterov momentum (Xie and others, 2022), as in Burn's Adan.

#define HWY_TARGET_INCLUDE "server/optim/adan.cc"
#include "server/optim/optimizer-inl.h"

HWY_BEFORE_NAMESPACE();
namespace stepwell::optim::HWY_NAMESPACE {
namespace {

bool Step(const v1::Adan& options, const ChunkStep& step) {
  const uint64_t steps = step.state.steps;
  const Objective objective(options.maximize(), /*weight_decay=*/0);
  const MovingAverage first(options.beta1());
  const MovingAverage changes(options.beta2());
  const MovingAverage second(options.beta3());
  const auto beta2 = static_cast<float>(options.beta2());
  // Both ways to decay come to a factor on the parameter and a factor on the step.
  const double decay = step.lr * options.weight_decay();
  const auto shrink = static_cast<float>(options.no_prox() ? 1 - decay : 1 / (1 + decay));
  const double rate = options.no_prox() ? step.lr : step.lr / (1 + decay);
  const auto m_weight = static_cast<float>(rate / BiasCorrection(options.beta1(), steps));
  const auto d_weight =
      static_cast<float>(rate * options.beta2() / BiasCorrection(options.beta2(), steps));
  const auto correction = static_cast<float>(1 / std::sqrt(BiasCorrection(options.beta3(), steps)));
  const auto eps = static_cast<float>(options.eps());
  float* exp_avg = step.slot("exp_avg");
  float* exp_avg_sq = step.slot("exp_avg_sq");
  float* exp_avg_diff = step.slot("exp_avg_diff");
  float* neg_pre_grad = step.slot("neg_pre_grad");
  const bool fresh = step.IsFresh("neg_pre_grad");

  return ApplyRule(step, [=](auto slots, auto p, auto g) HWY_ATTR {
    g = objective.Gradient(p, g);
    const auto change = fresh ? slots.Zero() : g + slots.Load(neg_pre_grad);
    const auto m = first.Of(slots.Load(exp_avg), g);
    const auto d = changes.Of(slots.Load(exp_avg_diff), change);
    const auto v = second.OfSquare(slots.Load(exp_avg_sq), g + beta2 * change);
    slots.Store(exp_avg, m);
    slots.Store(exp_avg_sq, v);
    slots.Store(exp_avg_diff, d);
    slots.Store(neg_pre_grad, hn::Neg(g));
    return shrink * p - (m_weight * m + d_weight * d) / (correction * hn::Sqrt(v) + eps);
  });
}

OptimizerOr Make(const v1::Adan& options) {
  RETURN_IF_ERROR(CheckOptions(options));
  const SlotSpecs slots = {{"exp_avg"}, {"exp_avg_sq"}, {"exp_avg_diff"}, {"neg_pre_grad"}};
  return WithKernel(options, {.step = Step, .slots = slots, .steps_tables = false});
}

}  // namespace
}  // namespace stepwell::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

STEPWELL_EXPORT_OPTIMIZER(v1::Adan);
