#include "server/app/admin_gate.h"

namespace stepwell::server {

HttpResponse AnswerAdmin(const HttpRequest& request, const AdminPages& pages,
                         const Security& security, bool closed_without_tokens) {
  const std::string& path = request.path;
  if (path == "/metrics" || path == "/healthz" || path == "/readyz") return pages.Get(path);
  if (security.tokens() == nullptr && closed_without_tokens) {
    return {403, "Off loopback, the status page needs a server with --tokens.\n"};
  }
  const absl::StatusOr<Grant> grant =
      Caller(security.tokens(), request.authorization, Access::kRead).Check();
  if (grant.ok()) return pages.Get(path, grant->prefix);
  return {
      .code = 401,
      .body = "This page needs a token: as the password, with any name, or as a Bearer token.\n",
      .headers = {{"WWW-Authenticate", R"(Basic realm="Stepwell")"}}};
}

}  // namespace stepwell::server
