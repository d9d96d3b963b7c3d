// Stochastic gradient descent, with momentum as in torch.optim.SGD.

#include "base/errors.h"
#include "server/optim/kernel_optimizer.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "server/optim/sgd.cc"
#include "hwy/foreach_target.h"
#include "server/optim/update_rule-inl.h"

HWY_BEFORE_NAMESPACE();
namespace stepwell::optim::HWY_NAMESPACE {
namespace {

bool StepSgd(const v1::Sgd& options, double lr, std::span<float> param, std::span<const float> grad,
             State& state) {
  const Objective objective(options.maximize(), options.weight_decay());
  const auto step_size = static_cast<float>(lr);
  if (options.momentum() == 0) {
    return ApplyRule(param, grad, [=](auto /*slots*/, auto p, auto g) HWY_ATTR {
      return p - step_size * objective.Gradient(p, g);
    });
  }

  const auto momentum = static_cast<float>(options.momentum());
  const auto damped = static_cast<float>(1 - options.dampening());
  const bool nesterov = options.nesterov();
  float* buffer = SlotValues(state, "momentum_buffer", param.size());
  const bool fresh = state.Find("momentum_buffer")->fresh;

  return ApplyRule(param, grad, [=](auto slots, auto p, auto g) HWY_ATTR {
    g = objective.Gradient(p, g);
    const auto velocity = fresh ? g : momentum * slots.Load(buffer) + damped * g;
    slots.Store(buffer, velocity);
    return p - step_size * (nesterov ? g + momentum * velocity : velocity);
  });
}

}  // namespace
}  // namespace stepwell::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace stepwell::optim {

HWY_EXPORT(StepSgd);

template <>
OptimizerOr FromOptions(const v1::Sgd& options) {
  RETURN_IF_ERROR(CheckOptions("sgd", {{"momentum", options.momentum(), kNonNegative},
                                       {"dampening", options.dampening(), kUpToOne},
                                       {"weight_decay", options.weight_decay(), kNonNegative}}));
  if (options.nesterov() && options.momentum() == 0) {
    return InvalidArgument("sgd.momentum is 0, but must be above 0 with sgd.nesterov");
  }
  SlotSpecs slots;
  if (options.momentum() != 0) slots.push_back({"momentum_buffer"});
  return WithKernel(options, slots, STEPWELL_DISPATCH(StepSgd));
}

}  // namespace stepwell::optim
#endif  // HWY_ONCE
