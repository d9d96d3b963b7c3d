#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "server/net/host_port.h"
#include "server/replica/observer.h"
#include "server/replica/options.h"
#include "server/rpc/rpc_server.h"
#include "server/rpc/security.h"
#include "server/telemetry/admin_pages.h"
#include "storage/volume/volume.h"

namespace stepwell::server {

// What a server is to its models: their lead, as is a server that is alone, or a follower.
class Role {
 public:
  // Recovers what there is to recover. The arguments, but for `options`, must outlive the role.
  // Blocks.
  static absl::StatusOr<std::unique_ptr<Role>> Assume(storage::Volume& volume,
                                                      const ModelOptions& options,
                                                      const Security& security, Observer& observer);

  virtual ~Role() = default;

  // The server must be destroyed before the role is.
  virtual absl::StatusOr<std::unique_ptr<RpcServer>> Serve(const HostPort& address,
                                                           const Security& security) = 0;

  // For the admin port. They never wait for a step or for another server.
  virtual AdminPages::Probes Probes() = 0;

  // The two halves of a clean stop, before and after the calls have drained. They block.
  virtual void PrepareToStop() {}
  virtual absl::Status Stop() = 0;
};

}  // namespace stepwell::server
