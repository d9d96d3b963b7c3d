// Adam (Kingma and Ba, 2015), as in torch.optim.Adam.

#define HWY_TARGET_INCLUDE "server/optim/adam.cc"
#include "server/optim/optimizer-inl.h"
// This comes second, since the header above brings in Highway.
#include "server/optim/adam_rule-inl.h"

HWY_BEFORE_NAMESPACE();
namespace stepwell::optim::HWY_NAMESPACE {
namespace {

bool Step(const v1::Adam& options, const ChunkStep& step) {
  return StepAdamRule(options, {.coupled = options.weight_decay()}, step);
}

OptimizerOr Make(const v1::Adam& options) {
  RETURN_IF_ERROR(CheckOptions(options));
  return WithKernel(options, {Step, AdamSlots(options.amsgrad())});
}

}  // namespace
}  // namespace stepwell::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

STEPWELL_EXPORT_OPTIMIZER(v1::Adam);
