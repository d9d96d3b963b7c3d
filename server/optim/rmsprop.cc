// RMSprop, plain or centered, as in torch.optim.RMSprop.

#define HWY_TARGET_INCLUDE "server/optim/rmsprop.cc"
#include "server/optim/optimizer-inl.h"

HWY_BEFORE_NAMESPACE();
namespace stepwell::optim::HWY_NAMESPACE {
namespace {

bool Step(const v1::RmsProp& options, const ChunkStep& step) {
  const Objective objective(options.maximize(), options.weight_decay());
  const MovingAverage average(options.alpha());
  const auto step_size = static_cast<float>(step.lr);
  const auto eps = static_cast<float>(options.eps());
  const auto momentum = static_cast<float>(options.momentum());
  float* square_avg = step.slot("square_avg");
  float* grad_avg = options.centered() ? step.slot("grad_avg") : nullptr;
  float* buffer = options.momentum() != 0 ? step.slot("momentum_buffer") : nullptr;

  return ApplyRule(step, [=](auto slots, auto p, auto g) HWY_ATTR {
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

OptimizerOr Make(const v1::RmsProp& options) {
  RETURN_IF_ERROR(CheckOptions(options, {{"alpha", kUpToOne}}));
  SlotSpecs slots = {{"square_avg"}};
  if (options.centered()) slots.push_back({"grad_avg"});
  if (options.momentum() != 0) slots.push_back({"momentum_buffer"});
  return WithKernel(options, {Step, slots});
}

}  // namespace
}  // namespace stepwell::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

STEPWELL_EXPORT_OPTIMIZER(v1::RmsProp);
