#pragma once

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/net/host_port.h"

namespace stepwell::server {

// Accepts the gRPC port's connections on a thread of its own, and closes those that the descriptor
// budget has no room for. Left to itself, gRPC would take every descriptor, and version 1.51 would
// then never accept again.
class ConnectionGate {
 public:
  // Takes over a connected socket, which is set up as gRPC sets up its own. `listener` accepted it.
  using Receiver = std::function<void(int descriptor, int listener)>;

  // Listens as Listen does, except that 0.0.0.0 takes IPv6 too. A connection breaks once what is
  // sent on it has gone unacknowledged for `patience`.
  static absl::StatusOr<std::unique_ptr<ConnectionGate>> Open(const HostPort& address,
                                                              absl::Duration patience,
                                                              Receiver receiver);

  // Closes the port. Once it returns, the receiver is not running and will not run again.
  virtual ~ConnectionGate() = default;

  virtual int port() const = 0;
};

}  // namespace stepwell::server
