#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace stepwell::server {

class Follower;
class Registry;
class Security;
class ShardLink;

// The gRPC listener: Stepwell's services, health and reflection.
class RpcServer {
 public:
  // Listens on `address` ("host:port"; port 0 picks a free one) and serves the other arguments,
  // which must outlive the server. `link` is null for a server that is alone. Fails if the address
  // is taken or is not this machine's.
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(const std::string& address,
                                                          const Security& security,
                                                          Registry& registry, ShardLink* link);
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(const std::string& address,
                                                          const Security& security,
                                                          Follower& follower, ShardLink& link);

  // Drains: reports NOT_SERVING, ends every wait with Unavailable, gives calls that are under way a
  // moment to finish, and returns once no handler is running.
  virtual ~RpcServer() = default;

  virtual int port() const = 0;
};

}  // namespace stepwell::server
