// The loop under every elementwise kernel. Like every -inl.h file, this is compiled once for each
// SIMD target, and is included after hwy/foreach_target.h.

#if defined(STEPWELL_OPTIM_ELEMENTWISE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef STEPWELL_OPTIM_ELEMENTWISE_INL_H_
#undef STEPWELL_OPTIM_ELEMENTWISE_INL_H_
#else
#define STEPWELL_OPTIM_ELEMENTWISE_INL_H_
#endif

#include <algorithm>
#include <concepts>
#include <cstddef>

#include "tensor/simd_targets.h"
// Highway's headers come after the choice of targets.
#include "hwy/cache_control.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace stepwell::optim::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// These let a formula mix floats with vectors. A double does not compile, so that every scalar is
// rounded once, in plain sight, before the loop.
template <std::same_as<float> F, class V, class D = hn::DFromV<V>>
HWY_INLINE V operator*(F factor, V v) {
  return hn::Set(D(), factor) * v;
}

template <std::same_as<float> F, class V, class D = hn::DFromV<V>>
HWY_INLINE V operator/(V v, F divisor) {
  return v / hn::Set(D(), divisor);
}

template <std::same_as<float> F, class V, class D = hn::DFromV<V>>
HWY_INLINE V operator+(V v, F term) {
  return v + hn::Set(D(), term);
}

// max(v, floor) and min(v, ceiling), keeping a NaN in `v`. What hn::Max and hn::Min make of a NaN,
// or of zeros with different signs, depends on the CPU.
template <class V>
HWY_INLINE V AtLeast(V v, V floor) {
  return hn::IfThenElse(v < floor, floor, v);
}

template <class V>
HWY_INLINE V AtMost(V v, V ceiling) {
  return hn::IfThenElse(v > ceiling, ceiling, v);
}

// How many elements ahead of a loop memory is requested. The CPU's own prefetcher stops at every
// page, and falls behind while the loop waits for a division.
inline constexpr size_t kPrefetchDistance = 256;

// The elements that one turn of a loop covers, at the same place in each of its arrays.
template <class D>
class Position {
 public:
  using Vector = hn::Vec<D>;

  HWY_INLINE Position(size_t index, size_t count)
      : index_(index), ahead_(std::min(index + kPrefetchDistance, count - 1)) {}

  HWY_INLINE Vector Splat(float value) const { return hn::Set(D(), value); }

  HWY_INLINE void Prefetch(const float* array) const { hwy::Prefetch(array + ahead_); }

  HWY_INLINE Vector Load(const float* array) const {
    Prefetch(array);
    return hn::LoadU(D(), array + index_);
  }

  HWY_INLINE void Store(float* array, Vector v) const { hn::StoreU(v, D(), array + index_); }

 private:
  size_t index_;
  size_t ahead_;
};

using FullVector = hn::ScalableTag<float>;
using OneLane = hn::CappedTag<float, 1>;

// Calls `body(position)` over `count` elements: whole vectors, then the rest one by one through the
// same code, so that an element's result does not depend on where it lies.
template <class Body>
HWY_INLINE HWY_FLATTEN void ForEachPosition(size_t count, Body body) {
  const size_t lanes = hn::Lanes(FullVector());
  size_t i = 0;
  for (; i + lanes <= count; i += lanes) body(Position<FullVector>(i, count));
  for (; i < count; ++i) body(Position<OneLane>(i, count));
}

}  // namespace stepwell::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // STEPWELL_OPTIM_ELEMENTWISE_INL_H_
