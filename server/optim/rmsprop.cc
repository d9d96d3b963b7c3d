// RMSprop, plain or centered, as in torch.optim.RMSprop.

#include "server/optim/kernel_optimizer.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "server/optim/rmsprop.cc"
#include "hwy/foreach_target.h"
#include "server/optim/update_rule-inl.h"

HWY_BEFORE_NAMESPACE();
namespace stepwell::optim::HWY_NAMESPACE {
namespace {

bool StepRmsProp(const v1::RmsProp& options, double lr, std::span<float> param,
                 std::span<const float> grad, State& state) {
  const Objective objective(options.maximize(), options.weight_decay());
  const MovingAverage average(options.alpha());
  const auto step_size = static_cast<float>(lr);
  const auto eps = static_cast<float>(options.eps());
  const auto momentum = static_cast<float>(options.momentum());
  float* square_avg = SlotValues(state, "square_avg", param.size());
  float* grad_avg = options.centered() ? SlotValues(state, "grad_avg", param.size()) : nullptr;
  float* buffer =
      options.momentum() != 0 ? SlotValues(state, "momentum_buffer", param.size()) : nullptr;

  return ApplyRule(param, grad, [=](auto slots, auto p, auto g) HWY_ATTR {
    g = objective.Gradient(p, g);
    const auto old_mean = slots.LoadIfAny(grad_avg);
    const auto old_velocity = slots.LoadIfAny(buffer);
    auto variance = average.OfSquare(slots.Load(square_avg), g);
    slots.Store(square_avg, variance);
    if (grad_avg != nullptr) {
      const auto mean = average.Of(old_mean, g);
      slots.Store(grad_avg, mean);
      // Under a steady gradient, rounding takes the difference below zero.
      variance = AtLeast(variance - mean * mean, slots.Zero());
    }
    const auto deviation = hn::Sqrt(variance) + eps;
    if (buffer == nullptr) return p - step_size * g / deviation;
    const auto velocity = momentum * old_velocity + g / deviation;
    slots.Store(buffer, velocity);
    return p - step_size * velocity;
  });
}

}  // namespace
}  // namespace stepwell::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace stepwell::optim {

HWY_EXPORT(StepRmsProp);

template <>
OptimizerOr FromOptions(const v1::RmsProp& options) {
  RETURN_IF_ERROR(CheckOptions("rmsprop", {{"alpha", options.alpha(), kUpToOne},
                                           {"eps", options.eps(), kNonNegative},
                                           {"weight_decay", options.weight_decay(), kNonNegative},
                                           {"momentum", options.momentum(), kNonNegative}}));
  SlotSpecs slots = {{"square_avg"}};
  if (options.centered()) slots.push_back({"grad_avg"});
  if (options.momentum() != 0) slots.push_back({"momentum_buffer"});
  return WithKernel(options, slots, STEPWELL_DISPATCH(StepRmsProp));
}

}  // namespace stepwell::optim
#endif  // HWY_ONCE
