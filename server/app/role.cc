#include "server/app/role.h"

#include <spdlog/spdlog.h>

#include <utility>

#include "base/status_macros.h"
#include "server/catalog/catalog.h"
#include "server/commit/follower.h"
#include "server/rpc/grpc_link.h"

namespace stepwell::server {
namespace {

class LeadRole final : public Role {
 public:
  LeadRole(std::unique_ptr<PeerLink> link, std::unique_ptr<Catalog> catalog)
      : link_(std::move(link)), catalog_(std::move(catalog)) {}

  absl::StatusOr<std::unique_ptr<RpcServer>> Serve(const HostPort& address,
                                                   const Security& security) override {
    return RpcServer::Start(address, security, *catalog_, link_.get());
  }
  AdminPages::Probes Probes() override {
    return {.overview = [this] { return catalog_->Survey(); },
            .health = [this] { return catalog_->context().volume.health(); }};
  }
  absl::Status Stop() override { return catalog_->Stop(); }

 private:
  const std::unique_ptr<PeerLink> link_;
  const std::unique_ptr<Catalog> catalog_;
};

class FollowerRole final : public Role {
 public:
  FollowerRole(std::unique_ptr<PeerLink> link, std::unique_ptr<Follower> follower)
      : link_(std::move(link)), follower_(std::move(follower)) {}

  absl::StatusOr<std::unique_ptr<RpcServer>> Serve(const HostPort& address,
                                                   const Security& security) override {
    return RpcServer::Start(address, security, *follower_, *link_);
  }
  AdminPages::Probes Probes() override {
    return {.overview = [this] { return follower_->Survey(); },
            .health = [this] { return follower_->context().volume.health(); }};
  }

  absl::Status Stop() override { return follower_->Stop(); }

  void PrepareToStop() override {
    if (follower_->PrepareToStop()) return;
    spdlog::warn("the lead took no last snapshot, so the models will go back to the one before");
  }

 private:
  const std::unique_ptr<PeerLink> link_;
  const std::unique_ptr<Follower> follower_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Role>> Role::Assume(storage::Volume& volume,
                                                   const ModelOptions& options,
                                                   const Security& security, Observer& observer) {
  std::unique_ptr<PeerLink> link =
      options.alone() ? nullptr : NewGrpcLink(options, security.PeerCredentials());
  if (options.shard > 0) {
    ASSIGN_OR_RETURN(auto follower, Follower::Start(volume, options, observer));
    return std::make_unique<FollowerRole>(std::move(link), std::move(follower));
  }
  ASSIGN_OR_RETURN(auto catalog, Catalog::Start(volume, options, observer, link.get()));
  return std::make_unique<LeadRole>(std::move(link), std::move(catalog));
}

}  // namespace stepwell::server
