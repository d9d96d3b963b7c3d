// The one table behind the server's flags, its STEPWELL_* variables and its TOML keys.

#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "server/app/logging.h"
#include "server/arbiter/arbiter.h"
#include "server/backup/backups.h"
#include "server/backup/restore.h"
#include "server/net/host_port.h"
#include "server/replica/options.h"
#include "server/rpc/security.h"
#include "server/standby/copy_options.h"

namespace stepwell::server {

// What a user can choose about a server. settings.cc says how each field is set.
struct ServerConfig {
  HostPort listen = {"127.0.0.1", 7450};
  HostPort admin = {"127.0.0.1", 7451};
  std::filesystem::path data_dir = "stepwell-data";
  std::filesystem::path port_file;  // Empty for none.

  SecurityOptions security;
  // Allows what CheckExposure would refuse, and changes nothing else.
  bool insecure = false;

  // `insecure` in these is filled in at start-up, as are the shard to restore and `born`.
  ArbiterOptions arbiter;
  CopyOptions copy;
  std::optional<HostPort> advertise;  // If unset, where it listens.
  BackupOptions backup;
  RestoreOptions restore;

  // Its memory, threads and scratch directory are filled in at start-up, from the other fields.
  ModelOptions models;
  // If unset, what the machine allows.
  std::optional<uint64_t> memory_limit;
  std::optional<int> threads;

  std::filesystem::path memory_log;  // Empty for none.
  uint64_t memory_log_limit = uint64_t{256} << 20;

  std::string simd = "auto";
  LogFormat log_format = LogFormat::kText;
};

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
