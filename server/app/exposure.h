#pragma once

#include "absl/status/status.h"
#include "server/app/server_config.h"

namespace stepwell::server {

// InvalidArgument if the server would let other machines in unchecked, or send them its token in
// clear. With `config.insecure` each of those is only a warning in the log.
absl::Status CheckExposure(const ServerConfig& config);

}  // namespace stepwell::server
