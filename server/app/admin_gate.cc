#include "server/app/admin_gate.h"

namespace stepwell::server {
namespace {

HttpResponse AnswerByToken(const HttpRequest& request, const AdminPages& pages,
                           const Security& security) {
  if (request.path == "/metrics" && request.authorization.empty()) return pages.PublicMetrics();
  // With no challenge, so that a browser does not ask for a token that it would send in clear.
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
