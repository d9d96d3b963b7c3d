// AdaGrad (Duchi, Hazan and Singer, 2011), as in torch.optim.Adagrad.

#include "server/optim/kernel_optimizer.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "server/optim/adagrad.cc"
#include "hwy/foreach_target.h"
#include "server/optim/update_rule-inl.h"

HWY_BEFORE_NAMESPACE();
namespace stepwell::optim::HWY_NAMESPACE {
namespace {

bool StepAdagrad(const v1::Adagrad& options, double lr, std::span<float> param,
                 std::span<const float> grad, State& state) {
  const Objective objective(options.maximize(), options.weight_decay());
  const auto earlier_steps = static_cast<double>(state.steps - 1);
  const auto step_size = static_cast<float>(lr / (1 + earlier_steps * options.lr_decay()));
  const auto eps = static_cast<float>(options.eps());
  float* sum = SlotValues(state, "sum", param.size());

  return ApplyRule(param, grad, [=](auto slots, auto p, auto g) HWY_ATTR {
    g = objective.Gradient(p, g);
    const auto squares = slots.Load(sum) + g * g;
    slots.Store(sum, squares);
    return p - step_size * g / (hn::Sqrt(squares) + eps);
  });
}

}  // namespace
}  // namespace stepwell::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace stepwell::optim {

HWY_EXPORT(StepAdagrad);

template <>
OptimizerOr FromOptions(const v1::Adagrad& options) {
  RETURN_IF_ERROR(CheckOptions("adagrad", {{"lr_decay", options.lr_decay(), kNonNegative},
                                           {"eps", options.eps(), kNonNegative},
                                           {"weight_decay", options.weight_decay(), kNonNegative},
                                           {"initial_accumulator_value",
                                            options.initial_accumulator_value(), kNonNegative}}));
  const SlotSpecs slots = {{"sum", static_cast<float>(options.initial_accumulator_value())}};
  return WithKernel(options, slots, STEPWELL_DISPATCH(StepAdagrad));
}

}  // namespace stepwell::optim
#endif  // HWY_ONCE
