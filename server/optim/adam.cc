// Adam (Kingma and Ba, 2015), as in torch.optim.Adam.

#include "server/optim/kernel_optimizer.h"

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

HWY_EXPORT(StepAdam);

template <>
OptimizerOr FromOptions(const v1::Adam& options) {
  return WithAdamKernel("adam", options, STEPWELL_DISPATCH(StepAdam));
}

}  // namespace stepwell::optim
#endif  // HWY_ONCE
