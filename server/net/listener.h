#pragma once

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <functional>

#include "absl/status/statusor.h"
#include "server/net/host_port.h"

namespace stepwell::server {

// Takes a new connection, or drops it. `listener` is the descriptor that accepted it. It must not
// block.
using ConnectionHandler = std::function<void(boost::asio::ip::tcp::socket, int listener)>;

// Listens on each address of this machine that `address` resolves to, and returns the port. [::]
// accepts both IPv4 and IPv6, or only IPv4 if the kernel has no IPv6. Connections go to `handler`
// on `io` until `io` is destroyed, and running out of descriptors only delays them. An error's
// message is just the system's reason, for the caller to annotate.
absl::StatusOr<int> Listen(boost::asio::io_context& io, const HostPort& address,
                           const ConnectionHandler& handler);

// Whether Listen would succeed now.
absl::Status CheckCanListen(const HostPort& address);

}  // namespace stepwell::server
