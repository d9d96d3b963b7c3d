#pragma once

#include <span>
#include <string>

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

}  // namespace stepwell::server
