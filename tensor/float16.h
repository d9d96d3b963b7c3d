// The two 16-bit floating-point formats, one value at a time. Narrowing rounds to nearest even. A
// NaN keeps its sign and the top of its payload and becomes quiet, as it does in x86 and Arm CPUs.

#pragma once

#include <bit>
#include <cstdint>

namespace stepwell {

// Drops the lowest `count` bits, rounding to nearest even.
constexpr uint32_t RoundOffBits(uint32_t bits, int count) {
  const uint32_t below_half = (1U << (count - 1)) - 1;
  return (bits + below_half + ((bits >> count) & 1)) >> count;
}

constexpr uint16_t FloatToBF16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
  return static_cast<uint16_t>(is_nan ? (bits >> 16) | 0x40 : RoundOffBits(bits, 16));
}

constexpr float BF16ToFloat(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// The difference between the exponent biases of float32 and float16, in a float32's exponent field.
inline constexpr uint32_t kF16Rebias = (127 - 15) << 23;

constexpr uint16_t FloatToF16(float value) {
  const uint32_t sign = (std::bit_cast<uint32_t>(value) >> 16) & 0x8000;
  const uint32_t bits = std::bit_cast<uint32_t>(value) & 0x7fffffff;
  const auto magnitude = std::bit_cast<float>(bits);
  uint32_t half = 0;
  if (magnitude < 0x1p-14F) {
    // Floats just above 0.5 are spaced like denormal float16s, so the addition does the rounding.
    half = std::bit_cast<uint32_t>(magnitude + 0.5F) - std::bit_cast<uint32_t>(0.5F);
  } else if (magnitude < 0x1p16F) {
    half = RoundOffBits(bits - kF16Rebias, 13);
  } else {
    half = bits > 0x7f800000 ? 0x7e00 | ((bits >> 13) & 0x3ff) : 0x7c00;
  }
  return static_cast<uint16_t>(sign | half);
}

constexpr float F16ToFloat(uint16_t half) {
  const uint32_t sign = (half & 0x8000U) << 16;
  const uint32_t magnitude = half & 0x7fffU;
  uint32_t bits = 0;
  if (magnitude < 0x400) {
    bits = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  } else if (magnitude < 0x7c00) {
    bits = (magnitude << 13) + kF16Rebias;
  } else {
    bits = magnitude > 0x7c00 ? 0x7fc00000 | (magnitude << 13) : 0x7f800000;
  }
  return std::bit_cast<float>(sign | bits);
}

}  // namespace stepwell
