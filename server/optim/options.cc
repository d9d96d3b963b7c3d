#include "server/optim/options.h"

#include <array>
#include <charconv>
#include <limits>
#include <string>

#include "base/errors.h"

namespace stepwell::optim {
namespace {

// What `value` has to be, or null if it is in `range`. A NaN fails every comparison.
const char* Violation(double value, Range range) {
  constexpr double kSmallest = std::numeric_limits<float>::denorm_min();
  constexpr double kLargest = std::numeric_limits<float>::max();
  switch (range) {
    case Range::kNonNegative:
      return value >= 0 && value <= kLargest ? nullptr : "at least 0 and finite as a float32";
    case Range::kPositive:
      return value >= kSmallest && value <= kLargest ? nullptr : "above 0 and finite as a float32";
    case Range::kBelowOne:
      return value >= 0 && value < 1 ? nullptr : "in [0, 1)";
    case Range::kUpToOne:
      return value >= 0 && value <= 1 ? nullptr : "in [0, 1]";
  }
  return nullptr;
}

// StrCat keeps six digits, and would report that 1 is not in [0, 1] when given 1.0000001.
std::string AllDigits(double value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

}  // namespace

absl::Status CheckOptions(const char* owner, std::initializer_list<Option> options) {
  for (const Option& option : options) {
    if (const char* expected = Violation(option.value, option.range)) {
      return InvalidArgument(owner, ".", option.name, " is ", AllDigits(option.value),
                             ", but must be ", expected);
    }
  }
  return absl::OkStatus();
}

}  // namespace stepwell::optim
