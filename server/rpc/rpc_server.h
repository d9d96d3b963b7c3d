#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "server/net/host_port.h"

namespace stepwell::server {

class Follower;
class Catalog;
class Security;
class PeerLink;

// The gRPC listener: Stepwell's services, health and reflection.
class RpcServer {
 public:
  // Listens on `address` and serves the other arguments,
  // which must outlive the server. `link` is null for a server that is alone. Fails if the address
  // is taken or is not this machine's, with only the system's reason for a message.
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(const HostPort& address,
                                                          const Security& security,
                                                          Catalog& catalog, PeerLink* link);
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(const HostPort& address,
                                                          const Security& security,
                                                          Follower& follower, PeerLink& link);

  // Drains: reports NOT_SERVING, ends every wait with Unavailable, gives calls that are under way a
  // moment to finish, and returns once no handler is running.
  virtual ~RpcServer() = default;

  virtual int port() const = 0;
};

}  // namespace stepwell::server
