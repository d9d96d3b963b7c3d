// Adam with decoupled weight decay (Loshchilov and Hutter, 2019), as in torch.optim.AdamW.

#define HWY_TARGET_INCLUDE "server/optim/adamw.cc"
#include "server/optim/optimizer-inl.h"
// This comes second, since the header above brings in Highway.
#include "server/optim/adam_rule-inl.h"

HWY_BEFORE_NAMESPACE();
namespace stepwell::optim::HWY_NAMESPACE {
namespace {

bool Step(const v1::AdamW& options, const ChunkStep& step) {
  const AdamDecay decay = {.decoupled = options.weight_decay(), .cautious = options.cautious()};
  return StepAdamRule(options, decay, step);
}

OptimizerOr Make(const v1::AdamW& options) {
  RETURN_IF_ERROR(CheckOptions(options));
  return WithKernel(options, {Step, AdamSlots(options.amsgrad())});
}

}  // namespace
}  // namespace stepwell::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

STEPWELL_EXPORT_OPTIMIZER(v1::AdamW);
