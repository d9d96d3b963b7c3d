#include "server/net/listener.h"

#include <boost/asio/ip/v6_only.hpp>
#include <boost/asio/steady_timer.hpp>
#include <chrono>
#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/errors.h"

namespace stepwell::server {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;

// An accept fails when descriptors have run out, and would fail again if it were retried at once.
constexpr std::chrono::milliseconds kAcceptRetryDelay{100};

// The pending accept or pause keeps `acceptor` alive.
void KeepAccepting(const std::shared_ptr<tcp::acceptor>& acceptor,
                   const ConnectionHandler& handler) {
  acceptor->async_accept([acceptor, handler](error_code error, tcp::socket socket) {
    if (!error) {
      handler(std::move(socket), acceptor->native_handle());
      return KeepAccepting(acceptor, handler);
    }
    auto pause = std::make_shared<asio::steady_timer>(acceptor->get_executor(), kAcceptRetryDelay);
    pause->async_wait([acceptor, handler, pause](error_code) { KeepAccepting(acceptor, handler); });
  });
}

error_code Bind(tcp::acceptor& acceptor, const tcp::endpoint& endpoint) {
  error_code error;
  acceptor.open(endpoint.protocol(), error);
  if (endpoint.address() == asio::ip::address_v6::any()) {
    if (error == asio::error::address_family_not_supported) {
      return Bind(acceptor, {asio::ip::address_v4::any(), endpoint.port()});
    }
    if (!error) acceptor.set_option(asio::ip::v6_only(false), error);
  }
  if (!error) acceptor.set_option(tcp::acceptor::reuse_address(true), error);
  if (!error) acceptor.bind(endpoint, error);
  if (!error) acceptor.listen(tcp::acceptor::max_listen_connections, error);
  return error;
}

}  // namespace

absl::StatusOr<int> Listen(asio::io_context& io, const HostPort& address,
                           const ConnectionHandler& handler) {
  error_code error;
  std::set<asio::ip::address> hosts;  // A hosts file may list one twice.
  for (const auto& entry :
       tcp::resolver(io).resolve(address.host, "0", tcp::resolver::numeric_service, error)) {
    hosts.insert(entry.endpoint().address());
  }

  // Skip an address that this machine lacks, since IPv6 is often off. But fail if one is in use, or
  // some clients would reach the program that has it.
  auto port = static_cast<uint16_t>(address.port);
  std::vector<tcp::acceptor> acceptors;
  for (const asio::ip::address& host : hosts) {
    tcp::acceptor acceptor(io);
    error = Bind(acceptor, {host, port});
    if (error == asio::error::address_in_use) return Unavailable(error.message());
    if (error) continue;
    port = acceptor.local_endpoint(error).port();
    acceptors.push_back(std::move(acceptor));
  }
  if (acceptors.empty()) return Unavailable(error.message());
  for (tcp::acceptor& acceptor : acceptors) {
    KeepAccepting(std::make_shared<tcp::acceptor>(std::move(acceptor)), handler);
  }
  return port;
}

absl::Status CheckCanListen(const HostPort& address) {
  asio::io_context never_run;
  return Listen(never_run, address, nullptr).status();
}

}  // namespace stepwell::server
