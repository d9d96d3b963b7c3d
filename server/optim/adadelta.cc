// Adadelta (Zeiler, 2012), as in torch.optim.Adadelta.

#define HWY_TARGET_INCLUDE "server/optim/adadelta.cc"
#include "server/optim/optimizer-inl.h"

HWY_BEFORE_NAMESPACE();
namespace stepwell::optim::HWY_NAMESPACE {
namespace {

bool Step(const v1::Adadelta& options, const ChunkStep& step) {
  const Objective objective(options.maximize(), options.weight_decay());
  const MovingAverage average(options.rho());
  const auto step_size = static_cast<float>(step.lr);
  const auto eps = static_cast<float>(options.eps());
  float* square_avg = step.slot("square_avg");
  float* acc_delta = step.slot("acc_delta");

  return ApplyRule(step, [=](auto slots, auto p, auto g) HWY_ATTR {
    g = objective.Gradient(p, g);
    const auto deltas = slots.Load(acc_delta);
    const auto squares = average.OfSquare(slots.Load(square_avg), g);
    // One root, where PyTorch takes two: the second would make the loop slower than memory.
    const auto delta = hn::Sqrt((deltas + eps) / (squares + eps)) * g;
    slots.Store(square_avg, squares);
    slots.Store(acc_delta, average.OfSquare(deltas, delta));
    return p - step_size * delta;
  });
}

OptimizerOr Make(const v1::Adadelta& options) {
  RETURN_IF_ERROR(CheckOptions(options, {{"rho", kUpToOne}}));
  return WithKernel(options, {Step, {{"square_avg"}, {"acc_delta"}}});
}

}  // namespace
}  // namespace stepwell::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

STEPWELL_EXPORT_OPTIMIZER(v1::Adadelta);
