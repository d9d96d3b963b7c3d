// Resilient backpropagation (Riedmiller and Braun, 1993), as in torch.optim.Rprop.

#define HWY_TARGET_INCLUDE "server/optim/rprop.cc"
#include "server/optim/optimizer-inl.h"

HWY_BEFORE_NAMESPACE();
namespace stepwell::optim::HWY_NAMESPACE {
namespace {

bool Step(const v1::Rprop& options, const ChunkStep& step) {
  const Objective objective(options.maximize(), /*weight_decay=*/0);
  const auto shrink = static_cast<float>(options.eta_minus());
  const auto grow = static_cast<float>(options.eta_plus());
  const auto least = static_cast<float>(options.step_size_min());
  const auto most = static_cast<float>(options.step_size_max());
  float* prev = step.slot("prev");
  float* step_size = step.slot("step_size");
  if (step.IsFresh("step_size")) {
    std::fill_n(step_size, step.param.size(), static_cast<float>(step.lr));
  }

  return ApplyRule(step, [=](auto slots, auto p, auto g) HWY_ATTR {
    g = objective.Gradient(p, g);
    const auto zero = slots.Zero();
    const auto agreement = g * slots.Load(prev);
    auto size = slots.Load(step_size);
    size = hn::IfThenElse(agreement > zero, grow * size,
                          hn::IfThenElse(agreement < zero, shrink * size, size));
    size = AtMost(AtLeast(size, zero + least), zero + most);
    g = hn::IfThenZeroElse(agreement < zero, g);
    slots.Store(prev, g);
    slots.Store(step_size, size);
    return p - WithSignOf(g, size);
  });
}

OptimizerOr Make(const v1::Rprop& options) {
  RETURN_IF_ERROR(CheckOptions(
      options, {{"eta_minus", {FLT_TRUE_MIN, kBelowOne.most, "in (0, 1)"}},
                {"eta_plus", {1 + DBL_EPSILON, FLT_MAX, "above 1 and finite as a float32"}}}));
  return WithKernel(options,
                    {.step = Step, .slots = {{"prev"}, {"step_size"}}, .steps_tables = false});
}

}  // namespace
}  // namespace stepwell::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

STEPWELL_EXPORT_OPTIMIZER(v1::Rprop);
