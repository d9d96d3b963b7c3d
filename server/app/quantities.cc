#include "server/app/quantities.h"

#include <array>
#include <cmath>
#include <optional>
#include <span>
#include <system_error>

#include "absl/strings/ascii.h"
#include "absl/strings/charconv.h"
#include "absl/strings/str_split.h"
#include "base/errors.h"

namespace stepwell::server {
namespace {

struct Unit {
  const char* spellings;  // Separated by commas. An empty one stands for no unit.
  double scale;
};

constexpr std::array kSizeUnits = {
    Unit{",b,bytes", 1},    Unit{"k,kb", 1e3},      Unit{"m,mb", 1e6},
    Unit{"g,gb", 1e9},      Unit{"t,tb", 1e12},     Unit{"ki,kib", 0x1p10},
    Unit{"mi,mib", 0x1p20}, Unit{"gi,gib", 0x1p30}, Unit{"ti,tib", 0x1p40},
};

constexpr std::array kTimeUnits = {
    Unit{"ms", 1e-3},
    Unit{",s,sec,secs,second,seconds", 1},
    Unit{"m,min,mins,minute,minutes", 60},
    Unit{"h,hr,hour,hours", 3600},
    Unit{"d,day,days", 86400},
};

constexpr double kLargestSize = 0x1p62;
constexpr absl::Duration kLongestInterval = absl::Hours(24 * 366);

// The number that `text` starts with, times the unit that follows it. Finite and not negative.
std::optional<double> ParseScaled(const std::string& text, std::span<const Unit> units) {
  double number = 0;
  const auto [rest, error] = absl::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || !std::isfinite(number) || number < 0) return std::nullopt;

  const std::string spelling = absl::AsciiStrToLower(
      absl::StripAsciiWhitespace(text.substr(static_cast<size_t>(rest - text.data()))));
  for (const Unit& unit : units) {
    for (const absl::string_view known : absl::StrSplit(unit.spellings, ',')) {
      if (known == spelling) return number * unit.scale;
    }
  }
  return std::nullopt;
}

std::optional<absl::Duration> ParseAnyDuration(const std::string& text) {
  if (const auto seconds = ParseScaled(text, kTimeUnits)) return absl::Seconds(*seconds);
  absl::Duration sum;
  if (absl::ParseDuration(absl::AsciiStrToLower(text), &sum)) return sum;
  return std::nullopt;
}

}  // namespace

absl::StatusOr<uint64_t> ParseByteSize(const std::string& text) {
  const std::optional<double> bytes = ParseScaled(text, kSizeUnits);
  if (!bytes || *bytes > kLargestSize) {
    return InvalidArgument("expected a size, such as 512MiB, 8GiB or 1.5GB");
  }
  return static_cast<uint64_t>(std::round(*bytes));
}

absl::StatusOr<absl::Duration> ParseInterval(const std::string& text) {
  const std::optional<absl::Duration> interval = ParseAnyDuration(text);
  if (!interval || *interval < absl::ZeroDuration() || *interval > kLongestInterval) {
    return InvalidArgument("expected a duration of up to a year, such as 500ms, 60s, 30m or 1h30m");
  }
  return *interval;
}

}  // namespace stepwell::server
