#include "tensor/differences.h"

#include <bit>
#include <cstring>

#include "base/check.h"
#include "tensor/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensor/differences.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace stepwell::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Elements are compared this many at a time, into the bits of one word.
constexpr size_t kGroup = 64;

template <typename T>
uint64_t DifferingInGroup(const std::byte* a, const std::byte* b) {
  const hn::CappedTag<T, kGroup> lanes;
  const hn::Repartition<uint8_t, decltype(lanes)> bytes;
  const auto load = [&](const std::byte* from, size_t element) HWY_ATTR {
    return hn::BitCast(
        lanes, hn::LoadU(bytes, reinterpret_cast<const uint8_t*>(from) + element * sizeof(T)));
  };
  uint64_t differing = 0;
  for (size_t at = 0; at < kGroup; at += hn::Lanes(lanes)) {
    uint64_t bits = 0;
    hn::StoreMaskBits(lanes, load(a, at) != load(b, at), reinterpret_cast<uint8_t*>(&bits));
    differing |= bits << at;
  }
  return differing;
}

template <typename T>
void Find(std::span<const std::byte> a, std::span<const std::byte> b, uint32_t first,
          std::vector<uint32_t>& positions) {
  const size_t count = a.size() / sizeof(T);
  size_t at = 0;
#if HWY_TARGET != HWY_SCALAR  // Whose one lane cannot be taken as bytes.
  for (; at + kGroup <= count; at += kGroup) {
    uint64_t differing = DifferingInGroup<T>(&a[at * sizeof(T)], &b[at * sizeof(T)]);
    for (; differing != 0; differing &= differing - 1) {
      positions.push_back(first + at + std::countr_zero(differing));
    }
  }
#endif
  for (; at < count; ++at) {
    if (std::memcmp(&a[at * sizeof(T)], &b[at * sizeof(T)], sizeof(T)) != 0) {
      positions.push_back(first + at);
    }
  }
}

void FindOfWidth(std::span<const std::byte> a, std::span<const std::byte> b, size_t width,
                 uint32_t first, std::vector<uint32_t>& positions) {
  if (width == 1) Find<uint8_t>(a, b, first, positions);
  if (width == 2) Find<uint16_t>(a, b, first, positions);
  if (width == 4) Find<uint32_t>(a, b, first, positions);
  if (width == 8) Find<uint64_t>(a, b, first, positions);
}

}  // namespace
}  // namespace stepwell::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace stepwell {

HWY_EXPORT(FindOfWidth);

void FindDifferences(std::span<const std::byte> a, std::span<const std::byte> b, size_t width,
                     uint32_t first, std::vector<uint32_t>& positions) {
  STEPWELL_CHECK(a.size() == b.size());
  HWY_DYNAMIC_DISPATCH(FindOfWidth)(a, b, width, first, positions);
}

}  // namespace stepwell
#endif
