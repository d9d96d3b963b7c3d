// What update rules share: the loop, the finite check, the denormal policy and common terms.

#if defined(STEPWELL_OPTIM_UPDATE_RULE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef STEPWELL_OPTIM_UPDATE_RULE_INL_H_
#undef STEPWELL_OPTIM_UPDATE_RULE_INL_H_
#else
#define STEPWELL_OPTIM_UPDATE_RULE_INL_H_
#endif

#include <cstdint>
#include <limits>
#include <span>

#include "base/check.h"
#include "server/optim/elementwise-inl.h"
#include "server/optim/power.h"
#include "server/optim/simple_optimizer.h"

HWY_BEFORE_NAMESPACE();
namespace stepwell::optim::HWY_NAMESPACE {

template <class D>
using Bits = hn::Vec<hn::RebindToUnsigned<D>>;

template <class D>
HWY_INLINE bool AllFinite(D d, Bits<D> bits) {
  return hn::AllTrue(d, hn::IsFinite(hn::BitCast(d, bits)));
}

// A rule's access to its slots at one position.
template <class D>
class StateAccess {
 public:
  using Vector = hn::Vec<D>;

  // `largest` keeps the bits of the largest magnitude that has been seen. A NaN's are above all.
  HWY_INLINE StateAccess(Position<D> at, Bits<D>& largest) : at_(at), largest_(largest) {}

  HWY_INLINE Vector Zero() const { return hn::Zero(D()); }
  HWY_INLINE Vector Load(const float* slot) const { return at_.Load(slot); }

  // Zero for a slot that the options do not use. This lets a rule load everything before it stores
  // anything: chunks are aligned alike, so the CPU makes a load wait for any earlier store.
  HWY_INLINE Vector LoadIfAny(const float* slot) const {
    return slot != nullptr ? Load(slot) : Zero();
  }

  // Stores a denormal as zero. Otherwise a moment that decays under zero gradients would stay
  // denormal for good, and slow down every later step.
  HWY_INLINE void Store(float* slot, Vector v) const {
    Watch(v);
    const auto denormal = hn::Abs(v) < at_.Splat(std::numeric_limits<float>::min());
    at_.Store(slot, hn::IfThenZeroElse(denormal, v));
  }

  HWY_INLINE void Watch(Vector v) const {
    largest_ = hn::Max(largest_, hn::BitCast(hn::RebindToUnsigned<D>(), hn::Abs(v)));
  }

 private:
  Position<D> at_;
  Bits<D>& largest_;
};

// Sets each element p of the parameter to `rule(slots, p, g)`, where `slots` is a StateAccess and p
// and g are vectors. Returns false if a new parameter or a stored state is not finite.
template <class Rule>
HWY_INLINE bool ApplyRule(const ChunkStep& step, Rule rule) {
  const std::span<float> param = step.param;
  const std::span<const float> grad = step.grad;
  STEPWELL_CHECK(param.size() == grad.size());
  auto vector_largest = hn::Zero(hn::RebindToUnsigned<FullVector>());
  auto lane_largest = hn::Zero(hn::RebindToUnsigned<OneLane>());
  ForEachPosition(param.size(), [&]<class D>(Position<D> at) HWY_ATTR {
    Bits<D>* largest = nullptr;
    if constexpr (std::same_as<D, FullVector>) {
      largest = &vector_largest;
    } else {
      largest = &lane_largest;
    }
    const StateAccess<D> slots(at, *largest);
    const auto updated = rule(slots, at.Load(param.data()), at.Load(grad.data()));
    slots.Watch(updated);
    at.Store(param.data(), updated);
  });
  return AllFinite(FullVector(), vector_largest) && AllFinite(OneLane(), lane_largest);
}

// `magnitude` with the sign of `v`, or zero where `v` is.
template <class V>
HWY_INLINE V WithSignOf(V v, V magnitude) {
  return hn::IfThenZeroElse(v == hn::Zero(hn::DFromV<V>()), hn::CopySign(magnitude, v));
}

// What a moving average that began at zero, and keeps `decay`, adds up to after `steps`.
inline double BiasCorrection(double decay, uint64_t steps) { return 1 - Power(decay, steps); }

// The gradient that a rule descends: negated to maximize, plus the gradient of the L2 penalty.
class Objective {
 public:
  Objective(bool maximize, double weight_decay)
      : maximize_(maximize),
        weight_decay_(static_cast<float>(weight_decay)),
        decays_(weight_decay_ != 0) {}

  template <class V>
  HWY_INLINE V Gradient(V p, V g) const {
    if (maximize_) g = hn::Neg(g);
    return decays_ ? g + weight_decay_ * p : g;
  }

 private:
  bool maximize_;
  float weight_decay_;
  bool decays_;
};

// Exponential moving averages that keep `decay` of the old value.
class MovingAverage {
 public:
  explicit MovingAverage(double decay)
      : decay_(static_cast<float>(decay)), weight_(static_cast<float>(1 - decay)) {}

  // As torch.lerp does, this starts from the nearer end, which keeps the rounding error small.
  template <class V>
  HWY_INLINE V Of(V average, V g) const {
    return weight_ < 0.5F ? average + weight_ * (g - average) : g - decay_ * (g - average);
  }

  template <class V>
  HWY_INLINE V OfSquare(V average, V g) const {
    return decay_ * average + weight_ * g * g;
  }

 private:
  float decay_;
  float weight_;
};

}  // namespace stepwell::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // STEPWELL_OPTIM_UPDATE_RULE_INL_H_
