// Conversions between float32 and the other floating-point types. Every SIMD target gives the same
// bits. The byte side needs no alignment, and must hold exactly as many elements as the float side.

#pragma once

#include <cstddef>
#include <span>

#include "tensor/dtype.h"

namespace stepwell {

// Converts `floats` to `dtype` (any but kI64), rounding to nearest even. A value out of range
// becomes an infinity, and a NaN stays a NaN.
void EncodeFloats(std::span<const float> floats, DType dtype, std::span<std::byte> out);

// Converts `bytes` of `dtype` (any but kI64) to float32: exactly, except that kF64 is rounded.
void DecodeFloats(std::span<const std::byte> bytes, DType dtype, std::span<float> out);

}  // namespace stepwell
