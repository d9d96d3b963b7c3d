#include "server/arbiter/kubernetes_client.h"

#include <cstdlib>
#include <nlohmann/json.hpp>

#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "proto/credentials.h"
#include "server/arbiter/secret_file.h"
#include "server/net/host_port.h"

namespace stepwell::server {
namespace {

constexpr const char* kAccountCa = "/var/run/secrets/kubernetes.io/serviceaccount/ca.crt";
constexpr const char* kAccountToken = "/var/run/secrets/kubernetes.io/serviceaccount/token";
constexpr size_t kLargestObject = 4 << 20;

absl::StatusOr<std::string> ApiServerAddress() {
  const std::string host(absl::NullSafeStringView(std::getenv("KUBERNETES_SERVICE_HOST")));
  const std::string port(absl::NullSafeStringView(std::getenv("KUBERNETES_SERVICE_PORT")));
  if (host.empty() || port.empty()) {
    return InvalidArgument(
        "KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT are not both set; outside a pod, ",
        "set them to the API server's host and port");
  }
  const bool bare_ipv6 = absl::StrContains(host, ':') && !host.starts_with('[');
  const std::string text = absl::StrCat(bare_ipv6 ? "[" + host + "]" : host, ":", port);
  const absl::StatusOr<HostPort> address = HostPort::Parse(text);
  if (!address.ok() || address->port == 0 || host.find_first_of("@?#") != std::string::npos) {
    return InvalidArgument("KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT make ",
                           Quoted(text), ", which is not HOST:PORT");
  }
  return address->ToString();
}

// The status code for a response that is not a success. Kubernetes sends a Status object as `body`.
absl::StatusCode CodeOfAnswer(int code, const nlohmann::json& body) {
  if (code >= 500 || code == 408 || code == 429) return absl::StatusCode::kUnavailable;
  if (code == 401) return absl::StatusCode::kUnauthenticated;
  if (code == 403) return absl::StatusCode::kPermissionDenied;
  if (code == 409) return absl::StatusCode::kAborted;
  // A 404 from some other server, or for a path that is not served, names no object.
  if (code == 404 && !TextAt(body, {"details", "name"}).empty()) return absl::StatusCode::kNotFound;
  return absl::StatusCode::kInvalidArgument;
}

}  // namespace

absl::StatusOr<std::unique_ptr<KubernetesClient>> KubernetesClient::New(
    const ArbiterOptions& options) {
  std::unique_ptr<KubernetesClient> client(new KubernetesClient());
  ASSIGN_OR_RETURN(client->address_, ApiServerAddress());

  const Credentials tls{.ca = options.ca.empty() ? kAccountCa : options.ca,
                        .cert = options.cert,
                        .key = options.key,
                        .token = {}};
  RETURN_IF_ERROR(tls.Check());
  HttpClient::Request& common = client->common_;
  if (tls.ca != kSystemRoots) common.ca = tls.ca;
  common.cert = tls.cert;
  common.key = tls.key;
  common.headers = {"Accept: application/json", "User-Agent: stepwell"};
  common.most_response_bytes = kLargestObject;

  const bool as_account = options.credentials.empty() && options.cert.empty();
  client->token_file_ = as_account ? kAccountToken : options.credentials;
  if (!client->token_file_.empty()) RETURN_IF_ERROR(client->ReadToken().status());
  return client;
}

absl::StatusOr<nlohmann::json> KubernetesClient::Call(const std::string& method,
                                                      const std::string& path,
                                                      const nlohmann::json& object,
                                                      absl::Time deadline) {
  HttpClient::Request request = common_;
  request.method = method;
  request.url = absl::StrCat("https://", address_, path);
  if (!token_file_.empty()) {
    // Read it for each request, since the kubelet replaces a token before it expires.
    ASSIGN_OR_RETURN(const std::string token, ReadToken());
    request.headers.push_back("Authorization: Bearer " + token);
  }
  const std::string sent =
      object.dump(-1, ' ', /*ensure_ascii=*/false, nlohmann::json::error_handler_t::replace);
  if (!object.is_null()) {
    request.headers.emplace_back("Content-Type: application/json");
    request.body = sent;
    // A second attempt would conflict with the first, and wrongly report that nothing had changed.
    request.at_most_once = true;
  }
  request.timeout = deadline - absl::Now();

  const absl::StatusOr<HttpClient::Response> response = http_.Send(request);
  RETURN_IF_ERROR(Annotate(response.status(), "the API server at ", address_));
  nlohmann::json body = nlohmann::json::parse(response->body, nullptr, /*allow_exceptions=*/false);
  if (response->code / 100 == 2) return body;
  const std::string reason = TextAt(body, {"message"});
  return absl::Status(CodeOfAnswer(response->code, body),
                      absl::StrCat("the API server at ", address_, " answered ", response->code,
                                   ": ", Quoted(reason.empty() ? response->body : reason)));
}

absl::StatusOr<std::string> KubernetesClient::ReadToken() const {
  absl::StatusOr<std::string> token = ReadSecretLine(token_file_);
  if (token.ok()) return token;
  return Annotate(
      token.status(), "cannot read a token from ",
      token_file_ == kAccountToken ? kAccountToken : "the file of --arbiter-credentials");
}

std::string TextAt(const nlohmann::json& object, std::initializer_list<const char*> keys) {
  const nlohmann::json* part = &object;
  for (const char* key : keys) {
    if (!part->contains(key)) return "";
    part = &part->at(key);
  }
  return part->is_string() ? part->get<std::string>() : "";
}

}  // namespace stepwell::server
