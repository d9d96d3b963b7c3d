// Reads the settings from the flags, the STEPWELL_* variables and the config file.

#pragma once

#include <span>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/app/settings.h"

namespace stepwell::server {

struct CommandLine {
  // The answer to --help or --version, to be printed in place of serving. Otherwise empty.
  std::string reply;
  GivenValues flags;
};

// Reads main's arguments, of which the first is the program. Of a repeated flag, the last counts.
// The values are not judged.
absl::StatusOr<CommandLine> ParseCommandLine(std::span<const char* const> arguments);

// Looks up an environment variable, as std::getenv does.
using Environment = absl::FunctionRef<const char*(const char* name)>;

// Takes each setting from its flag, else its variable, else the config file, else its default. An
// empty variable counts as unset. An error is one line that says where the bad value came from.
absl::StatusOr<ServerConfig> LoadConfig(GivenValues flags, Environment environment);

}  // namespace stepwell::server
