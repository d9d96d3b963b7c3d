// Adam with decoupled weight decay (Loshchilov and Hutter, 2019), as in torch.optim.AdamW.

#include "server/optim/kernel_optimizer.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "server/optim/adamw.cc"
#include "hwy/foreach_target.h"
#include "server/optim/adam_rule-inl.h"

HWY_BEFORE_NAMESPACE();
namespace stepwell::optim::HWY_NAMESPACE {
namespace {

bool StepAdamW(const v1::AdamW& options, double lr, std::span<float> param,
               std::span<const float> grad, State& state) {
  const AdamDecay decay = {.decoupled = options.weight_decay(), .cautious = options.cautious()};
  return StepAdamRule(options, decay, lr, param, grad, state);
}

}  // namespace
}  // namespace stepwell::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace stepwell::optim {

HWY_EXPORT(StepAdamW);

template <>
OptimizerOr FromOptions(const v1::AdamW& options) {
  return WithAdamKernel("adamw", options, STEPWELL_DISPATCH(StepAdamW));
}

}  // namespace stepwell::optim
#endif  // HWY_ONCE
