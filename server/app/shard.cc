#include "server/app/shard.h"

#include <spdlog/spdlog.h>

#include <utility>

#include "absl/memory/memory.h"
#include "base/status_macros.h"
#include "server/rpc/grpc_link.h"

namespace stepwell::server {

absl::StatusOr<std::unique_ptr<Shard>> Shard::Start(std::shared_ptr<Context> context,
                                                    const Security& security,
                                                    const BackupOptions& backup, uint64_t series) {
  auto shard = absl::WrapUnique(new Shard);
  shard->context_ = context;
  const ModelOptions& options = context->options;
  if (!options.alone()) shard->link_ = NewGrpcLink(options, security.PeerCredentials());
  if (options.shard > 0) {
    ASSIGN_OR_RETURN(shard->follower_, Follower::Start(std::move(context)));
    return shard;
  }
  ASSIGN_OR_RETURN(shard->catalog_, Catalog::Start(std::move(context), shard->link_.get()));
  if (backup.destination.empty()) return shard;
  ASSIGN_OR_RETURN(shard->backups_, Backups::Start(*shard->catalog_, backup, series));
  return shard;
}

Shard::~Shard() {
  if (!catalog_) return;
  // The process may go on as a standby, whose metrics have no models.
  for (const auto& model : catalog_->Models()) context_->observer.OnModelDeleted(model->name());
}

void Shard::AddCalls(Service& service) {
  if (follower_) return AddFollowerCalls(service, *follower_, *link_);
  AddLeadCalls(service, *catalog_, link_.get());
  AddBackupCalls(service, backups_.get());
}

void Shard::DescribeBackups(v1::GetStatusResponse& status) const {
  if (backups_) *status.mutable_backup() = backups_->Status();
}

void Shard::PrepareToStop() {
  if (backups_) backups_->Stop();
  if (follower_ && !follower_->PrepareToStop()) {
    spdlog::warn("the lead took no last snapshot, so the models will go back to the one before");
  }
}

}  // namespace stepwell::server
