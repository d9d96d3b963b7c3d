#include "server/net/host_port.h"

#include <boost/asio/ip/address.hpp>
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

}  // namespace stepwell::server
