// Stochastic gradient descent, with momentum as in torch.optim.SGD.

#define HWY_TARGET_INCLUDE "server/optim/sgd.cc"
#include "server/optim/optimizer-inl.h"

HWY_BEFORE_NAMESPACE();
namespace stepwell::optim::HWY_NAMESPACE {
namespace {

bool Step(const v1::Sgd& options, const ChunkStep& step) {
  const Objective objective(options.maximize(), options.weight_decay());
  const auto step_size = static_cast<float>(step.lr);
  if (options.momentum() == 0) {
    return ApplyRule(step, [=](auto /*slots*/, auto p, auto g)
                               HWY_ATTR { return p - step_size * objective.Gradient(p, g); });
  }

  const auto momentum = static_cast<float>(options.momentum());
  const auto damped = static_cast<float>(1 - options.dampening());
  const bool nesterov = options.nesterov();
  float* buffer = step.slot("momentum_buffer");
  const bool fresh = step.IsFresh("momentum_buffer");

  return ApplyRule(step, [=](auto slots, auto p, auto g) HWY_ATTR {
    g = objective.Gradient(p, g);
    const auto velocity = fresh ? g : momentum * slots.Load(buffer) + damped * g;
    slots.Store(buffer, velocity);
    return p - step_size * (nesterov ? g + momentum * velocity : velocity);
  });
}

OptimizerOr Make(const v1::Sgd& options) {
  RETURN_IF_ERROR(CheckOptions(options, {{"dampening", kUpToOne}}));
  if (options.nesterov() && options.momentum() == 0) {
    return InvalidArgument("sgd.momentum is 0, but must be above 0 with sgd.nesterov");
  }
  SlotSpecs slots;
  if (options.momentum() != 0) slots.push_back({"momentum_buffer"});
  return WithKernel(options, {Step, slots});
}

}  // namespace
}  // namespace stepwell::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

STEPWELL_EXPORT_OPTIMIZER(v1::Sgd);
