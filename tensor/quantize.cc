#include "tensor/quantize.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "base/check.h"

namespace stepwell {
namespace {

constexpr float kLargestCode = 127;

// Magnitudes are ordered as their bits are, with infinity and NaN above the rest.
float ScaleOf(std::span<const float> block) {
  uint32_t most = 0;
  for (const float value : block) most = std::max(most, std::bit_cast<uint32_t>(std::abs(value)));
  const auto largest = std::bit_cast<float>(most);
  return std::isfinite(largest) ? largest / kLargestCode : std::numeric_limits<float>::quiet_NaN();
}

// A float this large has no fraction, so adding it rounds to nearest even, with no library call.
int8_t CodeOf(float ratio) {
  constexpr float kRounder = 0x1.8p23F;
  return static_cast<int8_t>(std::clamp(ratio, -kLargestCode, kLargestCode) + kRounder - kRounder);
}

}  // namespace

void Quantize(std::span<const float> floats, std::span<std::byte> out) {
  STEPWELL_CHECK(out.size() == QuantizedBytes(floats.size()));
  for (size_t first = 0; first < floats.size(); first += kQuantBlock) {
    const std::span block = floats.subspan(first, std::min(kQuantBlock, floats.size() - first));
    const float scale = ScaleOf(block);
    std::byte* next = &out[QuantizedBytes(first)];
    std::memcpy(next, &scale, sizeof(scale));
    next += sizeof(scale);
    for (const float value : block) {
      *next++ = static_cast<std::byte>(scale > 0 ? CodeOf(value / scale) : 0);
    }
  }
}

void Dequantize(std::span<const std::byte> bytes, std::span<float> out) {
  STEPWELL_CHECK(bytes.size() == QuantizedBytes(out.size()));
  for (size_t first = 0; first < out.size(); first += kQuantBlock) {
    const std::byte* next = &bytes[QuantizedBytes(first)];
    float scale = 0;
    std::memcpy(&scale, next, sizeof(scale));
    next += sizeof(scale);
    for (float& value : out.subspan(first, std::min(kQuantBlock, out.size() - first))) {
      value = scale * static_cast<float>(static_cast<int8_t>(*next++));
    }
  }
}

}  // namespace stepwell
