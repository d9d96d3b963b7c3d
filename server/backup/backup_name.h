#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>

namespace stepwell::server {

// Names a backup, as in "00c0ffee00c0ffee-3-20270104-144218-123456". Those of a series sort oldest
// first, and by term before time, since the clocks of a shard's copies may differ.
struct BackupName {
  // Accepts only what ToString writes.
  static std::optional<BackupName> Parse(const std::string& text);
  // The backup that wrote `object`. Returns nothing if that is not a valid object name, and so
  // might not be safe in a path.
  static std::optional<BackupName> OfObject(const std::string& object);

  std::string ToString() const;
  // The name of the backup's object of that number.
  std::string Object(uint64_t number) const;

  auto operator<=>(const BackupName&) const = default;

  uint64_t series = 0;
  uint64_t term = 0;
  int64_t unix_micros = 0;
};

// The prefix of the names of a series' backups and objects.
std::string SeriesName(uint64_t series);

}  // namespace stepwell::server
