#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "server/rpc/calls.h"
#include "server/rpc/security.h"

namespace stepwell::server {

// The models that a server serves, as a lead with its backups or as a follower. A server that is
// alone is a lead. Without Stop, destroying it is as a crash.
class Shard {
 public:
  // `series` is as for Backups. Blocks.
  static absl::StatusOr<std::unique_ptr<Shard>> Start(std::shared_ptr<Context> context,
                                                      const Security& security,
                                                      const BackupOptions& backup, uint64_t series);
  ~Shard();

  void AddCalls(Service& service);

  // Any thread may call these two, which do not block.
  Overview Survey() const { return follower_ ? follower_->Survey() : catalog_->Survey(); }
  void DescribeBackups(v1::GetStatusResponse& status) const;

  // Call PrepareToStop while calls are still served, and Stop after the last call. Both block.
  void PrepareToStop();
  absl::Status Stop() { return follower_ ? follower_->Stop() : catalog_->Stop(); }

 private:
  Shard() = default;

  // Each of these uses those above it.
  std::shared_ptr<Context> context_;
  std::unique_ptr<PeerLink> link_;      // Null if the server is alone.
  std::unique_ptr<Follower> follower_;  // One of these two is null.
  std::unique_ptr<Catalog> catalog_;
  std::unique_ptr<Backups> backups_;  // Null without --backup-to.
};

}  // namespace stepwell::server
