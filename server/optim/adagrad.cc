// AdaGrad (Duchi, Hazan and Singer, 2011), as in torch.optim.Adagrad.

#define HWY_TARGET_INCLUDE "server/optim/adagrad.cc"
#include "server/optim/optimizer-inl.h"

HWY_BEFORE_NAMESPACE();
namespace stepwell::optim::HWY_NAMESPACE {
namespace {

bool Step(const v1::Adagrad& options, const ChunkStep& step) {
  const Objective objective(options.maximize(), options.weight_decay());
  const auto earlier_steps = static_cast<double>(step.state.steps - 1);
  const auto step_size = static_cast<float>(step.lr / (1 + earlier_steps * options.lr_decay()));
  const auto eps = static_cast<float>(options.eps());
  float* sum = step.slot("sum");

  return ApplyRule(step, [=](auto slots, auto p, auto g) HWY_ATTR {
    g = objective.Gradient(p, g);
    const auto squares = slots.Load(sum) + g * g;
    slots.Store(sum, squares);
    return p - step_size * g / (hn::Sqrt(squares) + eps);
  });
}

OptimizerOr Make(const v1::Adagrad& options) {
  RETURN_IF_ERROR(CheckOptions(options));
  return WithKernel(options,
                    {Step, {{"sum", static_cast<float>(options.initial_accumulator_value())}}});
}

}  // namespace
}  // namespace stepwell::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

STEPWELL_EXPORT_OPTIMIZER(v1::Adagrad);
