#pragma once

#include <google/protobuf/message.h>

#include <cfloat>
#include <initializer_list>
#include <string_view>

#include "absl/status/status.h"

namespace stepwell::optim {

// A range of values. It includes both its ends, and holds only numbers that are finite as a
// float32.
struct Range {
  double least;
  double most;
  const char* text;
};
inline constexpr Range kNonNegative = {0, FLT_MAX, "at least 0 and finite as a float32"};
inline constexpr Range kPositive = {FLT_TRUE_MIN, FLT_MAX, "above 0 and finite as a float32"};
inline constexpr Range kBelowOne = {0, 1 - DBL_EPSILON / 2, "in [0, 1)"};
inline constexpr Range kFinite = {-FLT_MAX, FLT_MAX, "finite as a float32"};
inline constexpr Range kUpToOne = {0, 1, "in [0, 1]"};

struct Option {
  const char* name;
  double value;
  Range range;
};

// InvalidArgument for the first option that is out of its range, which it calls "owner.name".
absl::Status CheckOptions(const char* owner, std::initializer_list<Option> options);

struct OptionRange {
  std::string_view name;
  Range range;
};

// The same for every number in an optimizer's `options`. Unless `ranges` say otherwise, a beta must
// be in [0, 1), and any other number at least 0.
absl::Status CheckOptions(const google::protobuf::Message& options,
                          std::initializer_list<OptionRange> ranges = {});

}  // namespace stepwell::optim
