#pragma once

#include <span>
#include <string>

#include "absl/status/status.h"
#include "tensor/dtype.h"

namespace stepwell::storage {

// How floats are stored. Integers are always kept whole. Only kFull and kDouble lose nothing.
enum class Precision { kFull, kHalf, kBFloat16, kDouble };

DType FloatType(Precision precision);

// OutOfRange, naming `holder`, if a finite value would become infinite as `type`.
absl::Status CheckFits(const std::string& holder, std::span<const float> floats, DType type);

}  // namespace stepwell::storage
