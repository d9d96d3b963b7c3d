#include "server/optim/gradient_kernels.h"

#include <algorithm>
#include <array>
#include <bit>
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

void SumsOfSquaresKernel(std::span<const float> values, std::span<double> sums) {
  constexpr size_t kParts = 8;  // As kPartialSums.
  using Doubles = hn::CappedTag<double, kParts>;
  constexpr size_t kLanes = hn::MaxLanes(Doubles());
  const size_t width = sums.empty() ? 0 : values.size() / sums.size();
  const size_t whole = width / kParts * kParts;
  for (size_t row = 0; row < sums.size(); ++row) {
    const float* const floats = values.data() + row * width;
    std::array<double, kParts> parts;
    for (size_t lane = 0; lane < kParts; lane += kLanes) {
      auto sum = hn::Zero(Doubles());
      for (size_t i = lane; i < whole; i += kParts) {
        const auto narrow = hn::LoadU(hn::Rebind<float, Doubles>(), floats + i);
        const auto wide = hn::PromoteTo(Doubles(), narrow);
        sum = sum + wide * wide;
      }
      hn::StoreU(sum, Doubles(), &parts[lane]);
    }
    for (size_t i = whole; i < width; ++i) parts[i - whole] += double{floats[i]} * floats[i];
    sums[row] = ((parts[0] + parts[4]) + (parts[2] + parts[6])) +
                ((parts[1] + parts[5]) + (parts[3] + parts[7]));
  }
}

// Adds noise to the bits that the narrow type lacks, and then clears them. The loop has no branch,
// so the compiler runs it on this target's vectors.
bool RoundStochasticallyKernel(std::span<float> values, DType dtype, uint32_t noise) {
  const bool half = dtype == DType::kF16;
  const uint32_t lost = half ? 0x1fff : 0xffff;
  // Below this, float16's values are evenly spaced, as they are from there to twice that.
  const auto smallest_normal = std::bit_cast<int32_t>(half ? 0x1p-14F : 0.F);
  const auto largest = std::bit_cast<int32_t>(half ? 0x1.ffcp15F : 0x1.fep127F);
  int32_t most = 0;
  for (uint32_t i = 0; i < static_cast<uint32_t>(values.size()); ++i) {
    uint32_t hash = noise + i * 0x9e3779b9;
    hash = (hash ^ (hash >> 16)) * 0x85ebca6b;
    hash = (hash ^ (hash >> 13)) * 0xc2b2ae35;
    const auto bits = std::bit_cast<int32_t>(values[i]);
    const int32_t magnitude = bits & INT32_MAX;
    const auto lift = std::bit_cast<float>(magnitude < smallest_normal ? smallest_normal : 0);
    const auto lifted = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + lift);
    const float rounded = std::bit_cast<float>((lifted + (hash >> 16 & lost)) & ~lost) - lift;
    most = std::max(most, std::bit_cast<int32_t>(rounded));
    values[i] = std::bit_cast<float>(std::bit_cast<int32_t>(rounded) | (bits & INT32_MIN));
  }
  return most <= largest;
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
HWY_EXPORT(SumsOfSquaresKernel);
HWY_EXPORT(RoundStochasticallyKernel);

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

void SumsOfSquares(std::span<const float> values, std::span<double> sums) {
  HWY_DYNAMIC_DISPATCH(SumsOfSquaresKernel)(values, sums);
}

bool RoundStochastically(std::span<float> values, DType dtype, uint32_t noise) {
  return HWY_DYNAMIC_DISPATCH(RoundStochasticallyKernel)(values, dtype, noise);
}

}  // namespace stepwell::optim
#endif  // HWY_ONCE
