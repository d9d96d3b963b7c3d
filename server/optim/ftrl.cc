// FTRL-Proximal (McMahan and others, 2013). The paper's z is kept multiplied by the learning rate,
// which changes nothing while that is constant, and lets a schedule take it to zero.

#include "base/status_macros.h"
#include "server/optim/kernel_optimizer.h"
#include "server/optim/options.h"
#include "stepwell/v1/optimizer.pb.h"
#include "tensor/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "server/optim/ftrl.cc"
#include "hwy/foreach_target.h"
#include "server/optim/update_rule-inl.h"

HWY_BEFORE_NAMESPACE();
namespace stepwell::optim::HWY_NAMESPACE {
namespace {

bool StepFtrl(const v1::Ftrl& options, double lr, std::span<float> param,
              std::span<const float> grad, State& state) {
  const auto rate = static_cast<float>(lr);
  const auto threshold = static_cast<float>(lr * options.l1());
  const auto damping = static_cast<float>(options.beta() + lr * options.l2());
  float* sum = SlotValues(state, "sum", param.size());
  float* linear = SlotValues(state, "linear", param.size());

  return ApplyRule(param, grad, [=](auto slots, auto p, auto g) HWY_ATTR {
    const auto earlier = slots.Load(sum);
    const auto squares = earlier + g * g;
    const auto root = hn::Sqrt(squares);
    const auto z = slots.Load(linear) + rate * g - (root - hn::Sqrt(earlier)) * p;
    slots.Store(sum, squares);
    slots.Store(linear, z);
    const auto excess = hn::Abs(z) + -threshold;
    const auto divisor = root + damping;
    return hn::IfThenElseZero(hn::And(excess > slots.Zero(), divisor > slots.Zero()),
                              hn::CopySign(excess, hn::Neg(z)) / divisor);
  });
}

}  // namespace
}  // namespace stepwell::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace stepwell::optim {
namespace {

HWY_EXPORT(StepFtrl);

SlotSpecs SlotsOf(const v1::Ftrl& options) {
  return {{"sum", static_cast<float>(options.initial_accumulator_value())}, {"linear"}};
}

}  // namespace

template <>
OptimizerOr FromOptions(const v1::Ftrl& options) {
  RETURN_IF_ERROR(CheckOptions(
      "ftrl",
      {{"l1", options.l1(), Range::kNonNegative},
       {"l2", options.l2(), Range::kNonNegative},
       {"beta", options.beta(), Range::kNonNegative},
       {"initial_accumulator_value", options.initial_accumulator_value(), Range::kNonNegative}}));
  return WithKernel(options, SlotsOf(options), [](auto&... arguments) {
    return HWY_DYNAMIC_DISPATCH(StepFtrl)(arguments...);
  });
}

}  // namespace stepwell::optim
#endif  // HWY_ONCE
