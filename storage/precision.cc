#include "storage/precision.h"

#include <algorithm>
#include <cmath>

#include "base/errors.h"

namespace stepwell::storage {

DType FloatType(Precision precision) {
  if (precision == Precision::kFull) return DType::kF32;
  return precision == Precision::kHalf ? DType::kF16 : DType::kF64;
}

absl::Status CheckFitsHalf(const std::string& holder, std::span<const float> floats) {
  // Halfway between the largest float16 and the next power of two, so it rounds to infinity.
  constexpr float kFirstOverflow = 65520;
  const auto large = std::ranges::find_if(floats, [](float value) {
    return std::isfinite(value) && std::abs(value) >= kFirstOverflow;
  });
  if (large == floats.end()) return absl::OkStatus();
  return NonFinite(holder, " holds ", *large,
                   ", which overflows half precision; use full precision");
}

}  // namespace stepwell::storage
