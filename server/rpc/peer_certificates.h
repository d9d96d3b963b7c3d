#pragma once

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "server/replica/copies.h"

namespace grpc {
class ServerContext;
}  // namespace grpc

namespace stepwell::server {

// Tells a cluster's servers from its clients, when they authenticate with certificates and no
// tokens. A peer's certificate is one that this server would accept on dialling a shard: it comes
// from the peers' CA, is good for a server, and names the host of a shard or of one of its copies.
// Thread-safe.
class PeerCertificates {
 public:
  // `ca` is a PEM file, which is read for each new connection, or kSystemRoots.
  PeerCertificates(std::filesystem::path ca, std::vector<std::string> hosts)
      : ca_(std::move(ca)), hosts_(std::move(hosts)) {}

  // PermissionDenied unless a peer made `call`. A connection's first call blocks on the disk.
  // `copies` is null without an arbiter.
  absl::Status Check(const grpc::ServerContext& call, Copies* copies);

 private:
  bool IsPeers(const std::string& leaf, const std::string& chain,
               const std::vector<std::string>& hosts) const;

  const std::filesystem::path ca_;
  const std::vector<std::string> hosts_;

  absl::Mutex mu_;
  // The remote address and the certificate of each connection that has passed the check.
  // Remembering them keeps signature checks out of steps, and lets an open connection outlive a
  // change of CA.
  absl::flat_hash_set<std::pair<std::string, std::string>> passed_ ABSL_GUARDED_BY(mu_);
};

}  // namespace stepwell::server
