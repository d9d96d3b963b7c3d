#include "tests/support/http.h"

#include <arpa/inet.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cstdint>

#include "absl/strings/str_cat.h"
#include "base/check.h"
#include "tests/support/eventually.h"

namespace stepwell::testing {
namespace {

// Sends `request` and returns all that comes back before the peer closes.
std::string Exchange(const std::string& address, const std::string& request) {
  const size_t colon = address.rfind(':');
  sockaddr_in peer{};
  peer.sin_family = AF_INET;
  peer.sin_port = htons(static_cast<uint16_t>(std::stoi(address.substr(colon + 1))));
  STEPWELL_CHECK(inet_pton(AF_INET, address.substr(0, colon).c_str(), &peer.sin_addr) == 1);

  const int connection = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  STEPWELL_CHECK(connection >= 0);
  const timeval patience = absl::ToTimeval(kPatience);
  setsockopt(connection, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience));

  std::string reply;
  if (connect(connection, reinterpret_cast<const sockaddr*>(&peer), sizeof(peer)) == 0 &&
      send(connection, request.data(), request.size(), MSG_NOSIGNAL) > 0) {
    std::array<char, 4096> block{};
    for (ssize_t size = 0; (size = read(connection, block.data(), block.size())) > 0;) {
      reply.append(block.data(), static_cast<size_t>(size));
    }
  }
  close(connection);
  return reply;
}

}  // namespace

HttpResponse HttpGet(const std::string& address, const std::string& path) {
  const std::string reply = Exchange(
      address,
      absl::StrCat("GET ", path, " HTTP/1.1\r\nHost: ", address, "\r\nConnection: close\r\n\r\n"));
  const size_t blank_line = reply.find("\r\n\r\n");
  if (blank_line == std::string::npos) return {};
  return {.status = std::stoi(reply.substr(reply.find(' '), 4)),
          .headers = reply.substr(0, blank_line),
          .body = reply.substr(blank_line + 4)};
}

}  // namespace stepwell::testing
