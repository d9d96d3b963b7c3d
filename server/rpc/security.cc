#include "server/rpc/security.h"

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/net/host_port.h"

namespace stepwell::server {

absl::StatusOr<Security> Security::Load(const SecurityOptions& options,
                                        const std::vector<std::string>& cluster, bool has_arbiter) {
  if (options.cert.empty() != options.key.empty()) {
    return InvalidArgument("--tls-cert and --tls-key go together; give both, or neither");
  }
  if (!options.tls() && !(options.client_ca.empty() && options.peer_ca.empty())) {
    return InvalidArgument("--tls-client-ca and --tls-peer-ca need --tls-cert and --tls-key");
  }
  if (options.client_ca == kSystemRoots) {
    return InvalidArgument("--tls-client-ca needs a file: anyone can get a public certificate");
  }
  Security security;
  security.options_ = options;
  RETURN_IF_ERROR(Credentials{.ca = options.client_ca}.Check());
  RETURN_IF_ERROR((Credentials{options.peer_ca, options.cert, options.key}.Check()));
  if (!options.authenticated()) return security;
  if (options.tokens.empty()) {
    std::vector<std::string> hosts;
    for (const std::string& address : cluster) {
      ASSIGN_OR_RETURN(const HostPort parsed, HostPort::Parse(address));
      hosts.push_back(parsed.host);
    }
    security.peer_certificates_ =
        std::make_shared<PeerCertificates>(security.PeerCredentials().ca, hosts);
    return security;
  }

  ASSIGN_OR_RETURN(security.tokens_, Tokens::Load(options.tokens));
  if ((cluster.size() > 1 || has_arbiter) && security.tokens_->peer_token().empty()) {
    return InvalidArgument("shards and standbys need a token for each other; add the same ",
                           "line `TOKEN peer` to ", Quoted(options.tokens), " on each");
  }
  return security;
}

Credentials Security::PeerCredentials() const {
  Credentials credentials{.ca = options_.peer_ca};
  if (credentials.ca.empty()) credentials.ca = options_.client_ca;
  if (credentials.ca.empty()) credentials.ca = options_.cert;
  if (!options_.client_ca.empty()) {
    credentials.cert = options_.cert;
    credentials.key = options_.key;
  }
  if (tokens_) credentials.token = [tokens = tokens_] { return tokens->peer_token(); };
  return credentials;
}

Caller::Caller(Tokens* tokens, const std::string& authorization, Access needed)
    : tokens_(tokens), token_(Tokens::DigestOf(authorization)), needed_(needed) {}

absl::StatusOr<Grant> Caller::Check() const {
  if (tokens_ == nullptr) return Grant{.role = needed_};
  ASSIGN_OR_RETURN(Grant grant, tokens_->Authorize(token_, needed_));
  if (!model_ || grant.Covers(*model_)) return grant;
  return absl::PermissionDeniedError("the token is only for models whose names start with " +
                                     Quoted(grant.prefix));
}

absl::Status Caller::Claim(const std::string& model) {
  model_ = model;
  return Check().status();
}

}  // namespace stepwell::server
