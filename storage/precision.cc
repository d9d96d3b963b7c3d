#include "storage/precision.h"

#include <algorithm>
#include <cmath>

#include "base/errors.h"

namespace stepwell::storage {

DType FloatType(Precision precision) {
  if (precision == Precision::kFull) return DType::kF32;
  if (precision == Precision::kBFloat16) return DType::kBF16;
  return precision == Precision::kHalf ? DType::kF16 : DType::kF64;
}

absl::Status CheckFits(const std::string& holder, std::span<const float> floats, DType type) {
  if (type != DType::kF16 && type != DType::kBF16) return absl::OkStatus();
  const bool half = type == DType::kF16;
  // Halfway between the type's largest value and the next power of two, so it rounds to infinity.
  const float first_overflow = half ? 0x1.ffep15F : 0x1.ffp127F;
  const auto large = std::ranges::find_if(floats, [&](float value) {
    return std::isfinite(value) && std::abs(value) >= first_overflow;
  });
  if (large == floats.end()) return absl::OkStatus();
  return NonFinite(holder, " holds ", *large, ", which overflows ",
                   half ? "half precision" : "bfloat16", "; use full precision");
}

}  // namespace stepwell::storage
