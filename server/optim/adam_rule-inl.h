// The rule of Adam and AdamW, which differ only in how they decay the weights.

#if defined(STEPWELL_OPTIM_ADAM_RULE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef STEPWELL_OPTIM_ADAM_RULE_INL_H_
#undef STEPWELL_OPTIM_ADAM_RULE_INL_H_
#else
#define STEPWELL_OPTIM_ADAM_RULE_INL_H_
#endif

#include <cmath>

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
bool StepAdamRule(const Options& options, AdamDecay decay, const ChunkStep& step) {
  const Objective objective(options.maximize(), decay.coupled);
  const MovingAverage first(options.beta1());
  const MovingAverage second(options.beta2());
  const auto step_size =
      static_cast<float>(step.lr / BiasCorrection(options.beta1(), step.state.steps));
  // A factor, where PyTorch divides: a second division would make the loop slower than memory.
  const auto correction =
      static_cast<float>(1 / std::sqrt(BiasCorrection(options.beta2(), step.state.steps)));
  // SparseAdam adds eps before that correction, and Adam after it.
  const auto eps = static_cast<float>(options.eps()) * (step.state.row_width > 0 ? correction : 1);
  const auto shrink = static_cast<float>(1 - step.lr * decay.decoupled);
  float* exp_avg = step.slot("exp_avg");
  float* exp_avg_sq = step.slot("exp_avg_sq");
  float* max_exp_avg_sq = options.amsgrad() ? step.slot("max_exp_avg_sq") : nullptr;

  return ApplyRule(step, [=](auto slots, auto p, auto g) HWY_ATTR {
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

inline SlotSpecs AdamSlots(bool amsgrad) {
  SlotSpecs slots = {{"exp_avg"}, {"exp_avg_sq"}};
  if (amsgrad) slots.push_back({"max_exp_avg_sq"});
  return slots;
}

}  // namespace stepwell::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // STEPWELL_OPTIM_ADAM_RULE_INL_H_
