// Adam with decoupled weight decay (Loshchilov and Hutter, 2019), as in torch.optim.AdamW.

#include <memory>
#include <utility>

#include "base/status_macros.h"
#include "server/optim/options.h"
#include "stepwell/v1/optimizer.pb.h"
#include "tensor/simd_targets.h"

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
namespace {

HWY_EXPORT(StepAdamW);

class AdamW final : public SimpleOptimizer {
 public:
  explicit AdamW(v1::AdamW options) : options_(std::move(options)) {}

  SlotSpecs slots() const override { return AdamSlots(options_.amsgrad()); }

  bool Step(double lr, std::span<float> param, std::span<const float> grad,
            State& state) const override {
    return HWY_DYNAMIC_DISPATCH(StepAdamW)(options_, lr, param, grad, state);
  }

 private:
  const v1::AdamW options_;
};

}  // namespace

template <>
OptimizerOr FromOptions(const v1::AdamW& options) {
  RETURN_IF_ERROR(CheckAdamOptions("adamw", options));
  return std::make_unique<const AdamW>(options);
}

}  // namespace stepwell::optim
#endif  // HWY_ONCE
