#pragma once

#include <cfloat>
#include <initializer_list>

#include "absl/status/status.h"

namespace stepwell::optim {

// It includes both its ends, and holds only numbers that are finite as a float32.
struct Range {
  double least;
  double most;
  const char* text;
};
inline constexpr Range kNonNegative = {0, FLT_MAX, "at least 0 and finite as a float32"};
inline constexpr Range kPositive = {FLT_TRUE_MIN, FLT_MAX, "above 0 and finite as a float32"};
inline constexpr Range kBelowOne = {0, 1 - DBL_EPSILON / 2, "in [0, 1)"};
inline constexpr Range kUpToOne = {0, 1, "in [0, 1]"};

struct Option {
  const char* name;
  double value;
  Range range;
};

// InvalidArgument for the first option that is out of its range, which it calls "owner.name".
absl::Status CheckOptions(const char* owner, std::initializer_list<Option> options);

}  // namespace stepwell::optim
