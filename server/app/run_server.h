#pragma once

#include "absl/status/status.h"
#include "server/app/settings.h"

namespace stepwell::server {

// Recovers, serves until SIGTERM or SIGINT, and stops cleanly. It sets up the whole process, so
// call it once, before any thread starts. A taken port or a locked data directory fails it before
// anything is logged.
absl::Status RunServer(const ServerConfig& config);

}  // namespace stepwell::server
