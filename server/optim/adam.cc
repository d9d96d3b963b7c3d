// Adam (Kingma and Ba, 2015), as in torch.optim.Adam.

#include "base/status_macros.h"
#include "server/optim/kernel_optimizer.h"
#include "server/optim/options.h"
#include "stepwell/v1/optimizer.pb.h"
#include "tensor/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "server/optim/adam.cc"
#include "hwy/foreach_target.h"
#include "server/optim/adam_rule-inl.h"

HWY_BEFORE_NAMESPACE();
namespace stepwell::optim::HWY_NAMESPACE {
namespace {

bool StepAdam(const v1::Adam& options, double lr, std::span<float> param,
              std::span<const float> grad, State& state) {
  return StepAdamRule(options, {.coupled = options.weight_decay()}, lr, param, grad, state);
}

}  // namespace
}  // namespace stepwell::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace stepwell::optim {
namespace {

HWY_EXPORT(StepAdam);

SlotSpecs SlotsOf(const v1::Adam& options) { return AdamSlots(options.amsgrad()); }

}  // namespace

template <>
OptimizerOr FromOptions(const v1::Adam& options) {
  RETURN_IF_ERROR(CheckAdamOptions("adam", options));
  return WithKernel(options, SlotsOf(options), [](auto&... arguments) {
    return HWY_DYNAMIC_DISPATCH(StepAdam)(arguments...);
  });
}

}  // namespace stepwell::optim
#endif  // HWY_ONCE
