#pragma once

#include <cstddef>
#include <cstdint>

namespace stepwell {

// Element types. Parameters and their state are held as kF32, integer buffers as kI64, and
// published tensors as bits that mean nothing here. The others appear on the wire and in records.
// The numbers are those of stepwell.v1.DType.
enum class DType : uint8_t {
  kF32 = 0,
  kBF16 = 1,
  kF16 = 2,
  kF64 = 3,
  kI64 = 4,
  kBits8 = 7,
  kBits16 = 8,
  kBits32 = 9,
  kBits64 = 10,
};

constexpr size_t ElementBytes(DType dtype) {
  if (dtype == DType::kF32 || dtype == DType::kBits32) return 4;
  if (dtype == DType::kBF16 || dtype == DType::kF16 || dtype == DType::kBits16) return 2;
  return dtype == DType::kBits8 ? 1 : 8;
}

}  // namespace stepwell
