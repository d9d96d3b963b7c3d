#pragma once

#include <boost/asio/io_context.hpp>
#include <functional>
#include <optional>
#include <thread>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/net/host_port.h"

namespace stepwell::server {

// Accepts connections to the gRPC port on a thread of its own, and closes those that exceed the
// descriptor budget. gRPC's own listener would use up every descriptor, and in version 1.51 would
// then never accept again.
class ConnectionGate {
 public:
  // Takes ownership of a connected socket, which has the options that gRPC sets on its own.
  // `listener` is the descriptor that accepted it.
  using Receiver = std::function<void(int descriptor, int listener)>;

  ~ConnectionGate() { Close(); }

  // Listens as Listen does, except that 0.0.0.0 accepts IPv6 too. A connection breaks once data
  // sent on it has gone unacknowledged for `patience`. Call it at most once.
  absl::Status Open(const HostPort& address, absl::Duration patience, Receiver receiver);
  int port() const { return port_; }

  // Closes the port. Once it returns, the receiver is not running and will not run again.
  void Close();

  // Breaks every connection that this process has accepted on the port, so that their reads and
  // writes fail. Their descriptors stay open, for their owner to close.
  void HangUp() const;

 private:
  void WarnOfRefusal();

  int port_ = 0;
  absl::Time warned_at_ = absl::InfinitePast();  // Only `thread_` uses it.
  std::optional<boost::asio::io_context> io_;    // It owns the listening sockets.
  std::thread thread_;
};

}  // namespace stepwell::server
