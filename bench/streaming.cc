#include "bench/streaming.h"

#include <benchmark/benchmark.h>

#include <array>
#include <cstddef>

#include "base/check.h"
#include "tensor/chunks.h"
#include "tensor/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bench/streaming.cc"
#include "hwy/foreach_target.h"
#include "server/optim/elementwise-inl.h"

HWY_BEFORE_NAMESPACE();
namespace stepwell::bench::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using optim::HWY_NAMESPACE::FullVector;
using Position = optim::HWY_NAMESPACE::Position<FullVector>;

constexpr size_t kLanes = hn::MaxLanes(FullVector());

template <size_t kArrays>
void UpdateArrays(const float* input, std::span<float* const> updated) {
  std::array<float*, kArrays> arrays{};
  size_t next = 0;
  for (float*& array : arrays) array = updated[next++];
  // Values stay as they are, but the compiler cannot know that and drop the stores.
  float zero = 0;
  benchmark::DoNotOptimize(zero);
  auto no_bits = hn::Set(FullVector(), zero);
  for (size_t i = 0; i < kChunkElements; i += kLanes) {
    const Position at(i, kChunkElements);
    if (input != nullptr) no_bits = hn::And(no_bits, at.Load(input));
#pragma GCC unroll 5
    for (float* array : arrays) at.Store(array, hn::Or(at.Load(array), no_bits));
  }
  benchmark::DoNotOptimize(hn::AllFalse(FullVector(), hn::IsNaN(no_bits)));
}

void Update(const float* input, std::span<float* const> updated) {
  constexpr std::array kLoops = {UpdateArrays<0>, UpdateArrays<1>, UpdateArrays<2>,
                                 UpdateArrays<3>, UpdateArrays<4>, UpdateArrays<5>};
  STEPWELL_CHECK(updated.size() < kLoops.size());
  kLoops[updated.size()](input, updated);
}

// The casts prefetch what they are about to write, too.
void PrefetchAndStore(Position at, float* array, hn::Vec<FullVector> v) {
  at.Prefetch(array);
  at.Store(array, v);
}

void Narrow(const float* chunk, float* half) {
  for (size_t i = 0; i < kChunkElements; i += 2 * kLanes) {
    const auto first = Position(i, kChunkElements).Load(chunk);
    const auto second = Position(i + kLanes, kChunkElements).Load(chunk);
    PrefetchAndStore(Position(i / 2, kChunkElements / 2), half, hn::And(first, second));
  }
}

void Widen(const float* half, float* chunk) {
  for (size_t i = 0; i < kChunkElements; i += 2 * kLanes) {
    const auto v = Position(i / 2, kChunkElements / 2).Load(half);
    PrefetchAndStore(Position(i, kChunkElements), chunk, v);
    PrefetchAndStore(Position(i + kLanes, kChunkElements), chunk, v);
  }
}

}  // namespace
}  // namespace stepwell::bench::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace stepwell::bench {

HWY_EXPORT(Update);
HWY_EXPORT(Narrow);
HWY_EXPORT(Widen);

void StreamUpdate(const float* input, std::span<float* const> updated) {
  HWY_DYNAMIC_DISPATCH(Update)(input, updated);
}

void StreamNarrowing(const float* chunk, float* half) { HWY_DYNAMIC_DISPATCH(Narrow)(chunk, half); }

void StreamWidening(const float* half, float* chunk) { HWY_DYNAMIC_DISPATCH(Widen)(half, chunk); }

}  // namespace stepwell::bench
#endif  // HWY_ONCE
