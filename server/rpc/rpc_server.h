#pragma once

#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <chrono>
#include <memory>

#include "server/net/connection_gate.h"
#include "server/rpc/service.h"

namespace stepwell::server {

// The gRPC listener: Stepwell's services, health and reflection.
class RpcServer {
 public:
  // The arguments must outlive the server.
  RpcServer(Context& context, const Security& security);
  // Drains: reports NOT_SERVING, ends every wait with Unavailable, gives calls that are under way a
  // moment to finish, and returns once no handler is running.
  ~RpcServer();

  // For adding the calls of a lead or a follower, before Listen.
  Service& service() { return service_; }

  // Fails if the address is taken or is not this machine's. The message is only the system's
  // reason, so the caller should add the address.
  absl::Status Listen(const HostPort& address);
  // Makes the destructor cancel calls almost at once, for a server whose role has changed.
  void SkipDraining() { drain_time_ = std::chrono::milliseconds(5); }
  int port() const { return gate_.port(); }

 private:
  const SecurityOptions security_;
  // Long enough for waits to notice the drain. Idle Step streams never end by themselves, so a stop
  // takes this long whenever a worker is connected.
  std::chrono::milliseconds drain_time_{500};
  Service service_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> acceptor_;
  ConnectionGate gate_;
};

}  // namespace stepwell::server
