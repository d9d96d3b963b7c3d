#include "server/app/host_port.h"

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <cstdint>
#include <limits>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "base/errors.h"
#include "base/text.h"

namespace stepwell::server {

absl::StatusOr<HostPort> HostPort::Parse(const std::string& text) {
  const size_t colon = text.rfind(':');
  absl::string_view host = absl::string_view(text).substr(0, colon);
  const bool bracketed = absl::StartsWith(host, "[") && absl::EndsWith(host, "]");
  if (bracketed) host = host.substr(1, host.size() - 2);

  int port = 0;
  if (colon == std::string::npos || host.empty() || !IsPrintable(text) ||
      host.find_first_of(bracketed ? "[]/ " : "[]/ :") != absl::string_view::npos ||
      !absl::SimpleAtoi(text.substr(colon + 1), &port)) {
    return InvalidArgument(
        "expected HOST:PORT, such as 127.0.0.1:7450, 0.0.0.0:7450 or [::1]:7450");
  }
  if (port < 0 || port > std::numeric_limits<uint16_t>::max()) {
    return InvalidArgument("expected a port from 0 to 65535");
  }
  return HostPort{std::string(host), port};
}

std::string HostPort::ToString() const {
  return absl::StrContains(host, ':') ? absl::StrCat("[", host, "]:", port)
                                      : absl::StrCat(host, ":", port);
}

bool HostPort::IsLoopback() const {
  boost::system::error_code not_numeric;
  const auto address = boost::asio::ip::make_address(host, not_numeric);
  return not_numeric ? absl::EqualsIgnoreCase(host, "localhost") : address.is_loopback();
}

absl::Status CheckCanListen(const HostPort& address) {
  using boost::asio::ip::tcp;
  boost::asio::io_context io;
  boost::system::error_code error;
  const auto found = tcp::resolver(io).resolve(address.host, std::to_string(address.port),
                                               tcp::resolver::numeric_service, error);
  // A name may stand for several addresses. This machine need not have them all (IPv6 is often
  // off), but if one is taken, some of our clients would reach the program that has it.
  bool bound = false;
  for (const auto& entry : found) {
    try {
      const tcp::acceptor acceptor(io, entry.endpoint(), /*reuse_addr=*/true);
      bound = true;
    } catch (const boost::system::system_error& failure) {
      error = failure.code();
      if (error == boost::asio::error::address_in_use) return Unavailable(error.message());
    }
  }
  return bound ? absl::OkStatus() : Unavailable(error.message());
}

}  // namespace stepwell::server
