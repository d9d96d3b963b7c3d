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

HttpResponse AnswerByToken(const HttpRequest& request, const AdminPages& pages,
                           const Security& security) {
  if (request.path == "/metrics" && request.authorization.empty()) return pages.PublicMetrics();
  // This has no WWW-Authenticate header, so that a browser does not ask for a token that it would
  // send in clear.
  if (security.options().tls() && !request.confidential) {
    return {403, "Use https: from another machine, a token is not taken over plain HTTP.\n"};
  }
  const absl::StatusOr<Grant> grant =
      Caller(security.tokens(), request.authorization, Access::kRead).Check();
  if (grant.ok()) return pages.Get(request.path, grant->prefix);
  return {
      .code = 401,
      .body = "This page needs a token: as the password, with any name, or as a Bearer token.\n",
      .headers = {{"WWW-Authenticate", R"(Basic realm="Stepwell")"}}};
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

HttpResponse AnswerAdmin(const HttpRequest& request, const AdminPages& pages,
                         const Security& security, bool exposed) {
  const std::string& path = request.path;
  if (path == "/healthz" || path == "/readyz") return pages.Get(path);
  if (security.tokens() != nullptr) return AnswerByToken(request, pages, security);
  if (!exposed || !security.options().authenticated() || request.certified) return pages.Get(path);
  if (path == "/metrics") return pages.PublicMetrics();
  return {403, "This page needs https and a client's certificate.\n"};
}

}  // namespace stepwell::server
