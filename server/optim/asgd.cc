// Averaged SGD (Polyak and Juditsky, 1992), as in torch.optim.ASGD. There, each step works out the
// rate of the next, so a change of the learning rate takes effect a step late.

#define HWY_TARGET_INCLUDE "server/optim/asgd.cc"
#include "server/optim/optimizer-inl.h"

HWY_BEFORE_NAMESPACE();
namespace stepwell::optim::HWY_NAMESPACE {
namespace {

bool Step(const v1::Asgd& options, const ChunkStep& step) {
  const Objective objective(options.maximize(), options.weight_decay());
  const float eta = ScalarOr(step.scalars, "eta", step.lr);
  const float mu = ScalarOr(step.scalars, "mu", 1);
  const bool averages = mu != 1;
  const auto shrink = static_cast<float>(1 - options.lambd() * eta);
  float* ax = step.slot("ax");

  return ApplyRule(step, [=](auto slots, auto p, auto g) HWY_ATTR {
    p = shrink * p - eta * objective.Gradient(p, g);
    const auto average = slots.Load(ax);
    slots.Store(ax, averages ? average + mu * (p - average) : p);
    return p;
  });
}

void Advance(const v1::Asgd& options, double lr, uint64_t steps, Scalars& scalars) {
  const auto count = static_cast<double>(steps);
  scalars
      .Clear();  // Any others were uploaded, and with these might be more than a tensor can list.
  SetScalar(scalars, "eta", lr / RealPower(1 + options.lambd() * lr * count, options.alpha()));
  SetScalar(scalars, "mu", 1 / std::max(1.0, count - options.t0()));
}

OptimizerOr Make(const v1::Asgd& options) {
  RETURN_IF_ERROR(CheckOptions(options));
  return WithKernel(options, {Step, {{"ax"}}, Advance, /*steps_tables=*/false});
}

}  // namespace
}  // namespace stepwell::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

STEPWELL_EXPORT_OPTIMIZER(v1::Asgd);
