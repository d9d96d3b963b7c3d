#pragma once

#include <string>

#include "absl/time/time.h"

namespace stepwell::server {

enum class LogFormat { kText, kJson };

// One line of the log, with its newline, whatever bytes `message` holds.
std::string FormatLogLine(LogFormat format, absl::Time time, const std::string& level,
                          std::string message);

// Sends spdlog's default logger to standard error, and gRPC's and protobuf's messages through it.
// Call it before any thread starts.
void StartLogging(LogFormat format);

}  // namespace stepwell::server
