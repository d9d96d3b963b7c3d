#pragma once

#include <cstddef>
#include <cstdint>

namespace stepwell {

// Element types. Parameters and their state are held as kF32, integer buffers as kI64; the others
// appear on the wire and in records. The numbers are those of stepwell.v1.DType.
enum class DType : uint8_t { kF32 = 0, kBF16 = 1, kF16 = 2, kF64 = 3, kI64 = 4 };

constexpr size_t ElementBytes(DType dtype) {
  if (dtype == DType::kF32) return 4;
  return dtype == DType::kBF16 || dtype == DType::kF16 ? 2 : 8;
}

}  // namespace stepwell
