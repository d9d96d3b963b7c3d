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

// Files, each empty if it is not used.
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

  // Null if calls need none.
  Tokens* tokens() const { return tokens_.get(); }

  // Null unless certificates are all that tells a peer from a client.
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

  // What they may do, if that includes this call.
  absl::StatusOr<Grant> Check() const;

  // Says what the call is about, for this and every later check. Empty stands for no one model,
  // which only a token without a prefix covers.
  absl::Status Claim(const std::string& model);
  std::string model() const { return model_.value_or(""); }

 private:
  Tokens* tokens_;
  std::optional<Tokens::Digest> token_;
  Access needed_;
  std::optional<std::string> model_;
};

}  // namespace stepwell::server
