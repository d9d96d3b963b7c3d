#include "server/optim/gradient_kernels.h"

#include <algorithm>
#include <array>
#include <cstddef>

#include "base/check.h"
#include "tensor/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "server/optim/gradient_kernels.cc"
#include "hwy/foreach_target.h"
#include "server/optim/elementwise-inl.h"

HWY_BEFORE_NAMESPACE();
namespace stepwell::optim::HWY_NAMESPACE {
namespace {

void ScaleKernel(std::span<float> values, float factor) {
  ForEachPosition(values.size(), [=](auto at) HWY_ATTR {
    at.Store(values.data(), factor * at.Load(values.data()));
  });
}

void AddScaledKernel(std::span<float> sum, std::span<const float> values, float factor) {
  ForEachPosition(sum.size(), [=](auto at) HWY_ATTR {
    at.Store(sum.data(), at.Load(sum.data()) + factor * at.Load(values.data()));
  });
}

void ClampKernel(std::span<float> values, float limit) {
  ForEachPosition(values.size(), [=](auto at) HWY_ATTR {
    const auto raised = AtLeast(at.Load(values.data()), at.Splat(-limit));
    at.Store(values.data(), AtMost(raised, at.Splat(limit)));
  });
}

// Element i goes to partial sum i % kPartialSums, however many of those a vector holds. That many
// also keep the widest target's adders busy. Changing it changes results.
constexpr size_t kPartialSums = 32;

double SumOfSquaresKernel(std::span<const float> values) {
  using Doubles = hn::ScalableTag<double>;
  constexpr size_t kLanes = hn::MaxLanes(Doubles());
  constexpr size_t kVectors = kPartialSums / kLanes;
  constexpr size_t kCacheLine = 64 / sizeof(float);

  // The constructor of a std::array would not be compiled for this target.
  hn::Vec<Doubles> vectors[kVectors];  // NOLINT(modernize-avoid-c-arrays)
  for (auto& vector : vectors) vector = hn::Zero(Doubles());
  size_t i = 0;
  for (; i + kPartialSums <= values.size(); i += kPartialSums) {
    const size_t ahead = std::min(i + 2 * kPrefetchDistance, values.size() - kPartialSums);
    hwy::Prefetch(&values[ahead]);
    hwy::Prefetch(&values[ahead + kCacheLine]);
#pragma GCC unroll 32  // So that the sums stay in registers.
    for (size_t k = 0; k < kVectors; ++k) {
      const auto narrow = hn::LoadU(hn::Rebind<float, Doubles>(), &values[i + k * kLanes]);
      const auto wide = hn::PromoteTo(Doubles(), narrow);
      vectors[k] = vectors[k] + wide * wide;
    }
  }

  std::array<double, kPartialSums> sums;
#pragma GCC unroll 32
  for (size_t k = 0; k < kVectors; ++k) hn::StoreU(vectors[k], Doubles(), &sums[k * kLanes]);
  for (; i < values.size(); ++i) sums[i % kPartialSums] += double{values[i]} * values[i];
  for (size_t half = kPartialSums / 2; half > 0; half /= 2) {
    for (size_t k = 0; k < half; ++k) sums[k] += sums[k + half];
  }
  return sums[0];
}

}  // namespace
}  // namespace stepwell::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace stepwell::optim {

HWY_EXPORT(ScaleKernel);
HWY_EXPORT(AddScaledKernel);
HWY_EXPORT(ClampKernel);
HWY_EXPORT(SumOfSquaresKernel);

void Scale(std::span<float> values, float factor) {
  HWY_DYNAMIC_DISPATCH(ScaleKernel)(values, factor);
}

void AddScaled(std::span<float> sum, std::span<const float> values, float factor) {
  STEPWELL_CHECK(sum.size() == values.size());
  HWY_DYNAMIC_DISPATCH(AddScaledKernel)(sum, values, factor);
}

void Clamp(std::span<float> values, float limit) {
  HWY_DYNAMIC_DISPATCH(ClampKernel)(values, limit);
}

double SumOfSquares(std::span<const float> values) {
  return HWY_DYNAMIC_DISPATCH(SumOfSquaresKernel)(values);
}

}  // namespace stepwell::optim
#endif  // HWY_ONCE
