// The one table behind the server's flags, its STEPWELL_* variables and its TOML keys.

#pragma once

#include <map>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "server/app/server_config.h"

namespace stepwell::server {

struct Setting {
  const char* name;         // "data-dir", for --data-dir, STEPWELL_DATA_DIR and the key data-dir.
  const char* placeholder;  // "DIR". Null for a flag that needs no value.
  const char* help;
  // Parses `text` into its field. An error says what was expected.
  absl::Status (*apply)(const std::string& text, ServerConfig& config);
};

std::span<const Setting> AllSettings();

// The flag and variable that name the config file, which therefore is not one of its keys.
inline constexpr const char* kConfigSetting = "config";

// A setting's value as a user gave it.
struct GivenValue {
  std::string text;
  std::string origin;  // For errors: "--threads", "STEPWELL_THREADS" or a line of a file.
};

// What one source gave, by the name of the setting.
using GivenValues = std::map<std::string, GivenValue>;

}  // namespace stepwell::server
