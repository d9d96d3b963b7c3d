#include "server/rpc/hang_up.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <bit>
#include <filesystem>
#include <system_error>

#include "absl/strings/numbers.h"

namespace stepwell::server {
namespace {

bool WasAcceptedOn(int descriptor, int port) {
  sockaddr_in6 local{};  // An IPv4 address has its family and port in the same places.
  sockaddr peer{};
  socklen_t local_size = sizeof(local);
  socklen_t peer_size = sizeof(peer);
  return getsockname(descriptor, std::bit_cast<sockaddr*>(&local), &local_size) == 0 &&
         (local.sin6_family == AF_INET || local.sin6_family == AF_INET6) &&
         ntohs(local.sin6_port) == port && getpeername(descriptor, &peer, &peer_size) == 0;
}

}  // namespace

void HangUp(int port) {
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc/self/fd", error), end; entry != end;
       entry.increment(error)) {
    int descriptor = 0;
    if (absl::SimpleAtoi(entry->path().filename().native(), &descriptor) &&
        WasAcceptedOn(descriptor, port)) {
      shutdown(descriptor, SHUT_RDWR);
    }
  }
}

}  // namespace stepwell::server
