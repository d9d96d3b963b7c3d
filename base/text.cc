#include "base/text.h"

#include <rapidjson/encodings.h>
#include <rapidjson/memorystream.h>

#include <array>
#include <string_view>

#include "absl/strings/str_format.h"

namespace stepwell {
namespace {

constexpr size_t kLongestQuote = 256;

// The length of the printable character that `text` starts with, or 0 if it starts with none.
size_t PrintableLength(std::string_view text) {
  rapidjson::MemoryStream bytes(text.data(), text.size());
  unsigned code_point = 0;
  if (!rapidjson::UTF8<>::Decode(bytes, &code_point)) return 0;
  const bool control = code_point < 0x20 || (code_point >= 0x7f && code_point < 0xa0);
  return control ? 0 : bytes.Tell();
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
