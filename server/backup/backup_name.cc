#include "server/backup/backup_name.h"

#include <algorithm>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/time/time.h"

namespace stepwell::server {

std::string SeriesName(uint64_t series) {
  return absl::StrCat(absl::Hex(series, absl::kZeroPad16));
}

std::string BackupName::ToString() const {
  return absl::StrCat(SeriesName(series), "-", term,
                      absl::FormatTime("-%E4Y%m%d-%H%M%S-%E6f", absl::FromUnixMicros(unix_micros),
                                       absl::UTCTimeZone()));
}

std::string BackupName::Object(uint64_t number) const {
  return absl::StrCat(ToString(), ".", number);
}

std::optional<BackupName> BackupName::Parse(const std::string& text) {
  const std::vector<std::string> parts = absl::StrSplit(text, absl::MaxSplits('-', 2));
  BackupName name;
  absl::Time time;
  if (parts.size() != 3 || !absl::SimpleHexAtoi(parts[0], &name.series) ||
      !absl::SimpleAtoi(parts[1], &name.term) ||
      !absl::ParseTime("%E4Y%m%d-%H%M%S-%E6f", parts[2], &time, nullptr)) {
    return std::nullopt;
  }
  name.unix_micros = absl::ToUnixMicros(time);
  return name.ToString() == text ? std::optional(name) : std::nullopt;
}

std::optional<BackupName> BackupName::OfObject(const std::string& object) {
  const size_t dot = object.find('.');
  const auto plain = [](char c) { return absl::ascii_isalnum(c) || c == '.'; };
  if (dot == std::string::npos || !std::ranges::all_of(object.substr(dot), plain)) {
    return std::nullopt;
  }
  return Parse(object.substr(0, dot));
}

}  // namespace stepwell::server
