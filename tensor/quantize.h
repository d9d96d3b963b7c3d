// Floats as blocks of int8 codes with a scale each: DTYPE_Q8, which tensor.proto specifies.

#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace stepwell {

inline constexpr size_t kQuantBlock = 256;

// The size of `count` elements that start a block.
constexpr uint64_t QuantizedBytes(uint64_t count) {
  return count + (count + kQuantBlock - 1) / kQuantBlock * sizeof(float);
}

// The bytes need no alignment, and their size must be QuantizedBytes(number of floats).
void Quantize(std::span<const float> floats, std::span<std::byte> out);
void Dequantize(std::span<const std::byte> bytes, std::span<float> out);

}  // namespace stepwell
