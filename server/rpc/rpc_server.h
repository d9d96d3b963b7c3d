#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/model/observer.h"

namespace stepwell::server {

class Registry;

// The gRPC listener: stepwell.v1.ParameterServer, health and reflection.
class RpcServer {
 public:
  // Listens on `address` ("host:port"; port 0 picks a free one) and serves `registry`, which must
  // outlive the server, as must `observer`. Fails if the address is taken or is not this machine's.
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(const std::string& address,
                                                          Registry& registry, Observer& observer);

  // Drains: reports NOT_SERVING, ends every wait with Unavailable, gives calls that are under way a
  // moment to finish, and returns once no handler is running.
  virtual ~RpcServer() = default;

  virtual int port() const = 0;
};

}  // namespace stepwell::server
