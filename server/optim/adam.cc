// Adam (Kingma and Ba, 2015), as in torch.optim.Adam.

#include <memory>
#include <utility>

#include "base/status_macros.h"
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

class Adam final : public SimpleOptimizer {
 public:
  explicit Adam(v1::Adam options) : options_(std::move(options)) {}

  SlotSpecs slots() const override { return AdamSlots(options_.amsgrad()); }

  bool Step(double lr, std::span<float> param, std::span<const float> grad,
            State& state) const override {
    return HWY_DYNAMIC_DISPATCH(StepAdam)(options_, lr, param, grad, state);
  }

 private:
  const v1::Adam options_;
};

}  // namespace

template <>
OptimizerOr FromOptions(const v1::Adam& options) {
  RETURN_IF_ERROR(CheckAdamOptions("adam", options));
  return std::make_unique<const Adam>(options);
}

}  // namespace stepwell::optim
#endif  // HWY_ONCE
