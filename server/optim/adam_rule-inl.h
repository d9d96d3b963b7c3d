// The rule of Adam and AdamW, which differ only in how they decay the weights.

#if defined(STEPWELL_OPTIM_ADAM_RULE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef STEPWELL_OPTIM_ADAM_RULE_INL_H_
#undef STEPWELL_OPTIM_ADAM_RULE_INL_H_
#else
#define STEPWELL_OPTIM_ADAM_RULE_INL_H_
#endif

#include <cmath>

#include "server/optim/kernel_optimizer.h"
#include "server/optim/power.h"
#include "server/optim/update_rule-inl.h"

HWY_BEFORE_NAMESPACE();
namespace stepwell::optim::HWY_NAMESPACE {

struct AdamDecay {
  double coupled = 0;    // Added to the gradient, as a multiple of the parameter.
  double decoupled = 0;  // Taken from the parameter itself, as a multiple of the learning rate.
  bool cautious = false;
};

// `Options` is v1::Adam or v1::AdamW.
template <class Options>
bool StepAdamRule(const Options& options, AdamDecay decay, double lr, std::span<float> param,
                  std::span<const float> grad, State& state) {
  const Objective objective(options.maximize(), decay.coupled);
  const MovingAverage first(options.beta1());
  const MovingAverage second(options.beta2());
  const auto step_size = static_cast<float>(lr / (1 - Power(options.beta1(), state.steps)));
  // A factor, where PyTorch divides: a second division would make the loop slower than memory.
  const auto correction =
      static_cast<float>(1 / std::sqrt(1 - Power(options.beta2(), state.steps)));
  // SparseAdam adds eps before that correction, and Adam after it.
  const auto eps = static_cast<float>(options.eps()) * (state.row_width > 0 ? correction : 1);
  const auto shrink = static_cast<float>(1 - lr * decay.decoupled);
  float* exp_avg = SlotValues(state, "exp_avg", param.size());
  float* exp_avg_sq = SlotValues(state, "exp_avg_sq", param.size());
  float* max_exp_avg_sq =
      options.amsgrad() ? SlotValues(state, "max_exp_avg_sq", param.size()) : nullptr;

  return ApplyRule(param, grad, [=](auto slots, auto p, auto g) HWY_ATTR {
    g = objective.Gradient(p, g);
    const auto m = first.Of(slots.Load(exp_avg), g);
    auto v = second.OfSquare(slots.Load(exp_avg_sq), g);
    slots.Store(exp_avg, m);
    slots.Store(exp_avg_sq, v);
    if (max_exp_avg_sq != nullptr) {
      v = AtLeast(v, slots.Load(max_exp_avg_sq));
      slots.Store(max_exp_avg_sq, v);
    }
    auto decayed = shrink * p;
    if (decay.cautious) {
      decayed = hn::IfThenElse(hn::Xor(p < slots.Zero(), m < slots.Zero()), p, decayed);
    }
    return decayed - step_size * m / (correction * hn::Sqrt(v) + eps);
  });
}

}  // namespace stepwell::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_TARGET == HWY_STATIC_TARGET  // Once, for all targets.
namespace stepwell::optim {

template <class Options, class Kernel>
OptimizerOr WithAdamKernel(const char* owner, const Options& options, Kernel kernel) {
  RETURN_IF_ERROR(CheckOptions(owner, {{"beta1", options.beta1(), kBelowOne},
                                       {"beta2", options.beta2(), kBelowOne},
                                       {"eps", options.eps(), kNonNegative},
                                       {"weight_decay", options.weight_decay(), kNonNegative}}));
  SlotSpecs slots = {{"exp_avg"}, {"exp_avg_sq"}};
  if (options.amsgrad()) slots.push_back({"max_exp_avg_sq"});
  return WithKernel(options, slots, kernel);
}

}  // namespace stepwell::optim
#endif

#endif  // STEPWELL_OPTIM_ADAM_RULE_INL_H_
