// Adam with Nesterov momentum (Dozat, 2016), as in torch.optim.NAdam.

#define HWY_TARGET_INCLUDE "server/optim/nadam.cc"
#include "server/optim/optimizer-inl.h"

HWY_BEFORE_NAMESPACE();
namespace stepwell::optim::HWY_NAMESPACE {
namespace {

// The momentum of step number `steps`, which warms up towards beta1.
double Momentum(const v1::NAdam& options, uint64_t steps) {
  const double exponent = static_cast<double>(steps) * options.momentum_decay();
  return options.beta1() * (1 - 0.5 * RealPower(0.96, exponent));
}

// The product of the momenta up to that step, given the `scalars` from before it.
double MomentumProduct(const v1::NAdam& options, uint64_t steps, const Scalars* scalars) {
  return ScalarOr(scalars, "mu_product", 1) * Momentum(options, steps);
}

bool Step(const v1::NAdam& options, const ChunkStep& step) {
  const uint64_t steps = step.state.steps;
  const double decoupled = options.decoupled_weight_decay() ? options.weight_decay() : 0;
  const Objective objective(options.maximize(), options.weight_decay() - decoupled);
  const MovingAverage first(options.beta1());
  const MovingAverage second(options.beta2());
  const double product = MomentumProduct(options, steps, step.scalars);
  const double next = Momentum(options, steps + 1);
  const auto g_weight =
      static_cast<float>(step.lr * (1 - Momentum(options, steps)) / (1 - product));
  const auto m_weight = static_cast<float>(step.lr * next / (1 - product * next));
  const auto correction = static_cast<float>(1 / std::sqrt(BiasCorrection(options.beta2(), steps)));
  const auto eps = static_cast<float>(options.eps());
  const auto shrink = static_cast<float>(1 - step.lr * decoupled);
  float* exp_avg = step.slot("exp_avg");
  float* exp_avg_sq = step.slot("exp_avg_sq");

  return ApplyRule(step, [=](auto slots, auto p, auto g) HWY_ATTR {
    g = objective.Gradient(p, g);
    const auto m = first.Of(slots.Load(exp_avg), g);
    const auto v = second.OfSquare(slots.Load(exp_avg_sq), g);
    slots.Store(exp_avg, m);
    slots.Store(exp_avg_sq, v);
    return shrink * p - (g_weight * g + m_weight * m) / (correction * hn::Sqrt(v) + eps);
  });
}

void Advance(const v1::NAdam& options, double /*lr*/, uint64_t steps, Scalars& scalars) {
  const double product = MomentumProduct(options, steps, &scalars);
  scalars.Clear();  // Any others were uploaded, and with this might be more than a tensor can list.
  SetScalar(scalars, "mu_product", product);
}

OptimizerOr Make(const v1::NAdam& options) {
  RETURN_IF_ERROR(CheckOptions(options));
  return WithKernel(options,
                    {Step, {{"exp_avg"}, {"exp_avg_sq"}}, Advance, /*steps_tables=*/false});
}

}  // namespace
}  // namespace stepwell::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

STEPWELL_EXPORT_OPTIMIZER(v1::NAdam);
