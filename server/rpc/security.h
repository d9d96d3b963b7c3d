#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/credentials.h"
#include "server/rpc/peer_certificates.h"
#include "server/rpc/tokens.h"

namespace stepwell::server {

// The files for TLS and tokens. A path is empty if that file is not used.
struct SecurityOptions {
  bool tls() const { return !cert.empty(); }
  bool authenticated() const { return !tokens.empty() || !client_ca.empty(); }

  std::filesystem::path cert;
  std::filesystem::path key;
  std::filesystem::path client_ca;
  std::filesystem::path peer_ca;
  std::filesystem::path tokens;
};

// How a server proves who it is, and whom it lets in. Thread-safe.
class Security {
 public:
  // Checks every file. InvalidArgument names the one at fault. `cluster` is as in ModelOptions.
  static absl::StatusOr<Security> Load(const SecurityOptions& options,
                                       const std::vector<std::string>& cluster,
                                       bool has_arbiter = false);

  const SecurityOptions& options() const { return options_; }

  // Null if calls need no token.
  Tokens* tokens() const { return tokens_.get(); }

  // Null unless callers authenticate with certificates and no tokens.
  PeerCertificates* peer_certificates() const { return peer_certificates_.get(); }

  // For calling the other servers of a cluster.
  Credentials PeerCredentials() const;

 private:
  SecurityOptions options_;
  std::shared_ptr<Tokens> tokens_;
  std::shared_ptr<PeerCertificates> peer_certificates_;
};

// Whoever made one call. Their token is looked up at every check, so one that is taken out of the
// file ends its streams too.
class Caller {
 public:
  // `tokens` may be null, and must otherwise outlive the caller.
  Caller(Tokens* tokens, const std::string& authorization, Access needed);

  // Returns what the caller's token allows. Fails if it does not allow this call.
  absl::StatusOr<Grant> Check() const;

  // Names the model that the call is about, and checks the token for it, as every later Check will.
  // An empty name stands for all models, which only a token without a prefix covers.
  absl::Status Claim(const std::string& model);
  std::string model() const { return model_.value_or(""); }

 private:
  Tokens* tokens_;
  std::optional<Tokens::Digest> token_;
  Access needed_;
  std::optional<std::string> model_;
};

}  // namespace stepwell::server
