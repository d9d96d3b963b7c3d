// Lion (Chen and others, 2023).

#include "server/optim/kernel_optimizer.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "server/optim/lion.cc"
#include "hwy/foreach_target.h"
#include "server/optim/update_rule-inl.h"

HWY_BEFORE_NAMESPACE();
namespace stepwell::optim::HWY_NAMESPACE {
namespace {

bool StepLion(const v1::Lion& options, double lr, std::span<float> param,
              std::span<const float> grad, State& state) {
  const Objective objective(options.maximize(), /*weight_decay=*/0);
  const MovingAverage direction(options.beta1());
  const MovingAverage momentum(options.beta2());
  const auto step_size = static_cast<float>(lr);
  const auto shrink = static_cast<float>(1 - lr * options.weight_decay());
  float* exp_avg = SlotValues(state, "exp_avg", param.size());

  return ApplyRule(param, grad, [=](auto slots, auto p, auto g) HWY_ATTR {
    g = objective.Gradient(p, g);
    const auto m = slots.Load(exp_avg);
    const auto c = direction.Of(m, g);
    slots.Store(exp_avg, momentum.Of(m, g));
    return shrink * p -
           hn::IfThenZeroElse(c == slots.Zero(), hn::CopySign(slots.Zero() + step_size, c));
  });
}

}  // namespace
}  // namespace stepwell::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace stepwell::optim {

HWY_EXPORT(StepLion);

template <>
OptimizerOr FromOptions(const v1::Lion& options) {
  RETURN_IF_ERROR(CheckOptions("lion", {{"beta1", options.beta1(), kBelowOne},
                                        {"beta2", options.beta2(), kBelowOne},
                                        {"weight_decay", options.weight_decay(), kNonNegative}}));
  return WithKernel(options, {{"exp_avg"}}, STEPWELL_DISPATCH(StepLion));
}

}  // namespace stepwell::optim
#endif  // HWY_ONCE
