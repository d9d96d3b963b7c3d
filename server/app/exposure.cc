#include "server/app/exposure.h"

#include <spdlog/spdlog.h>

#include <string>

#include "base/errors.h"
#include "base/status_macros.h"
#include "proto/channel.h"

namespace stepwell::server {
namespace {

absl::Status RefuseUnlessInsecure(const ServerConfig& config, const std::string& danger,
                                  const char* remedy) {
  if (!config.insecure) {
    return InvalidArgument(danger, "; give ", remedy,
                           ", or on a network that you trust, --insecure");
  }
  spdlog::warn("{}; the setting `insecure` (or STEPWELL_INSECURE) allows that", danger);
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckExposure(const ServerConfig& config) {
  const SecurityOptions& security = config.security;
  if (security.tls() && security.authenticated()) return absl::OkStatus();
  for (const HostPort& address : {config.listen, config.admin}) {
    if (address.IsLoopback()) continue;
    RETURN_IF_ERROR(RefuseUnlessInsecure(
        config, address.ToString() + " is not a loopback address, and lacks TLS or authentication",
        "--tls-cert and --tls-key, with --tokens or --tls-client-ca"));
  }
  if (security.tokens.empty()) return absl::OkStatus();
  for (size_t shard = 0; shard < config.models.cluster.size(); ++shard) {
    const std::string& address = config.models.cluster[shard];
    if (shard == config.models.shard || IsLoopback(address)) continue;
    RETURN_IF_ERROR(RefuseUnlessInsecure(
        config, absl::StrCat("the peer token would go to ", address, " in clear"),
        "--tls-cert and --tls-key"));
  }
  return absl::OkStatus();
}

}  // namespace stepwell::server
