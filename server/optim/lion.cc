// Lion (Chen and others, 2023).

#define HWY_TARGET_INCLUDE "server/optim/lion.cc"
#include "server/optim/optimizer-inl.h"

HWY_BEFORE_NAMESPACE();
namespace stepwell::optim::HWY_NAMESPACE {
namespace {

bool Step(const v1::Lion& options, const ChunkStep& step) {
  const Objective objective(options.maximize(), /*weight_decay=*/0);
  const MovingAverage direction(options.beta1());
  const MovingAverage momentum(options.beta2());
  const auto step_size = static_cast<float>(step.lr);
  const auto shrink = static_cast<float>(1 - step.lr * options.weight_decay());
  float* exp_avg = step.slot("exp_avg");

  return ApplyRule(step, [=](auto slots, auto p, auto g) HWY_ATTR {
    g = objective.Gradient(p, g);
    const auto m = slots.Load(exp_avg);
    const auto c = direction.Of(m, g);
    slots.Store(exp_avg, momentum.Of(m, g));
    return shrink * p - WithSignOf(c, slots.Zero() + step_size);
  });
}

OptimizerOr Make(const v1::Lion& options) {
  RETURN_IF_ERROR(CheckOptions(options));
  return WithKernel(options, {Step, {{"exp_avg"}}});
}

}  // namespace
}  // namespace stepwell::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

STEPWELL_EXPORT_OPTIMIZER(v1::Lion);
