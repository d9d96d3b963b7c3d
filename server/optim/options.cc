#include "server/optim/options.h"

#include <array>
#include <charconv>
#include <string>

#include "base/errors.h"

namespace stepwell::optim {
namespace {

// StrCat keeps six digits, and would report that 1 is not in [0, 1] when given 1.0000001.
std::string AllDigits(double value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

}  // namespace

absl::Status CheckOptions(const char* owner, std::initializer_list<Option> options) {
  for (const auto& [name, value, range] : options) {
    if (value >= range.least && value <= range.most) continue;  // Never a NaN.
    return InvalidArgument(owner, ".", name, " is ", AllDigits(value), ", but must be ",
                           range.text);
  }
  return absl::OkStatus();
}

}  // namespace stepwell::optim
