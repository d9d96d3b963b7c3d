#pragma once

#include <filesystem>

#include "absl/status/status.h"
#include "server/net/host_port.h"

namespace stepwell::server {

// Writes the two addresses, one to a line. A reader sees both of them, or what was there before.
absl::Status WritePortFile(const std::filesystem::path& path, const HostPort& rpc,
                           const HostPort& admin);

}  // namespace stepwell::server
