#include "base/text.h"

#include <array>
#include <bit>
#include <string_view>

#include "absl/strings/str_format.h"

namespace stepwell {
namespace {

constexpr size_t kLongestQuote = 256;

// The length of the printable character that `text` starts with, or 0 if it starts with none.
size_t PrintableLength(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text.front());
  if (lead < 0x80) return lead >= 0x20 && lead != 0x7f ? 1 : 0;

  const auto length = static_cast<size_t>(std::countl_one(lead));
  if (length < 2 || length > 4 || length > text.size()) return 0;
  uint32_t code_point = lead & (0x7fU >> length);
  for (const char next : text.substr(1, length - 1)) {
    if ((next & 0xc0) != 0x80) return 0;
    code_point = code_point << 6 | (next & 0x3f);
  }
  // Anything lower is an overlong encoding or, below 0xa0, a control character.
  constexpr std::array<uint32_t, 5> kLowest = {0, 0, 0xa0, 0x800, 0x10000};
  const bool surrogate = code_point >= 0xd800 && code_point <= 0xdfff;
  return code_point >= kLowest[length] && code_point <= 0x10ffff && !surrogate ? length : 0;
}

}  // namespace

std::string Quoted(const std::string& text) {
  std::string quoted = "\"";
  std::string_view rest = text;
  while (!rest.empty() && quoted.size() <= kLongestQuote) {
    const size_t length = PrintableLength(rest);
    if (length == 0) {
      absl::StrAppendFormat(&quoted, "\\x%02x", static_cast<unsigned char>(rest.front()));
      rest.remove_prefix(1);
      continue;
    }
    if (rest.front() == '"' || rest.front() == '\\') quoted += '\\';
    quoted += rest.substr(0, length);
    rest.remove_prefix(length);
  }
  return quoted + (rest.empty() ? "\"" : "\"...");
}

bool IsPrintable(const std::string& text) {
  for (std::string_view rest = text; !rest.empty();) {
    const size_t length = PrintableLength(rest);
    if (length == 0) return false;
    rest.remove_prefix(length);
  }
  return true;
}

std::string FormatBytes(uint64_t bytes) {
  if (bytes < 1024) return absl::StrFormat("%d B", bytes);
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double scaled = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; scaled >= 1024; scaled /= 1024) ++unit;
  return absl::StrFormat("%.1f %s", scaled, kUnits[unit]);
}

}  // namespace stepwell
