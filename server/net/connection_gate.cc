#include "server/net/connection_gate.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <spdlog/spdlog.h>
#include <sys/socket.h>

#include <bit>
#include <filesystem>
#include <system_error>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/time/clock.h"
#include "base/status_macros.h"
#include "server/net/descriptor_budget.h"
#include "server/net/listener.h"

namespace stepwell::server {
namespace {

using boost::asio::ip::tcp;

constexpr absl::Duration kTimeBetweenWarnings = absl::Minutes(1);

// Sets the options that gRPC expects. If it returns true, `socket` no longer owns its descriptor.
bool SetUpAndRelease(tcp::socket& socket, absl::Duration patience) {
  const int descriptor = socket.native_handle();
  const auto patience_ms = static_cast<int>(absl::ToInt64Milliseconds(patience));
  fcntl(descriptor, F_SETFD, FD_CLOEXEC);
  setsockopt(descriptor, IPPROTO_TCP, TCP_USER_TIMEOUT, &patience_ms, sizeof(patience_ms));
  boost::system::error_code error;
  socket.set_option(tcp::no_delay(true), error);
  if (!error) socket.native_non_blocking(true, error);
  if (!error) socket.release(error);
  return !error;
}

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

absl::Status ConnectionGate::Open(const HostPort& address, absl::Duration patience,
                                  Receiver receiver) {
  const auto admit = [this, patience, receiver = std::move(receiver)](tcp::socket socket,
                                                                      int listener) {
    const int descriptor = socket.native_handle();
    if (!MayKeepDescriptor(descriptor, DescriptorUse::kConnection)) return WarnOfRefusal();
    if (SetUpAndRelease(socket, patience)) receiver(descriptor, listener);
  };
  const HostPort widened = address.host == "0.0.0.0" ? HostPort{"::", address.port} : address;
  ASSIGN_OR_RETURN(port_, Listen(io_.emplace(), widened, admit));
  thread_ = std::thread([this] { io_->run(); });
  return absl::OkStatus();
}

void ConnectionGate::WarnOfRefusal() {
  if (absl::Now() < warned_at_ + kTimeBetweenWarnings) return;
  warned_at_ = absl::Now();
  spdlog::warn("refusing new connections until some close; to allow more, raise `ulimit -n`");
}

void ConnectionGate::Close() {
  if (io_) io_->stop();
  if (thread_.joinable()) thread_.join();
  io_.reset();
}

void ConnectionGate::HangUp() const {
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc/self/fd", error), end; entry != end;
       entry.increment(error)) {
    int descriptor = 0;
    if (absl::SimpleAtoi(entry->path().filename().native(), &descriptor) &&
        WasAcceptedOn(descriptor, port_)) {
      shutdown(descriptor, SHUT_RDWR);
    }
  }
}

}  // namespace stepwell::server
