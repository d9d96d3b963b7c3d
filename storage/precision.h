#pragma once

#include <span>
#include <string>

#include "absl/status/status.h"
#include "tensor/dtype.h"

namespace stepwell::storage {

// How floats are stored. Integers are always kept whole. Only kFull and kDouble lose nothing.
enum class Precision { kFull, kHalf, kDouble };

DType FloatType(Precision precision);

// OutOfRange, naming `holder`, if a finite value would become infinite at half precision.
absl::Status CheckFitsHalf(const std::string& holder, std::span<const float> floats);

}  // namespace stepwell::storage
