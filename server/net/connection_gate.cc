#include "server/net/connection_gate.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <spdlog/spdlog.h>

#include <thread>
#include <utility>

#include "absl/time/clock.h"
#include "base/status_macros.h"
#include "server/net/descriptor_budget.h"
#include "server/net/listener.h"

namespace stepwell::server {
namespace {

using boost::asio::ip::tcp;

constexpr absl::Duration kTimeBetweenWarnings = absl::Minutes(1);

class AsioGate final : public ConnectionGate {
 public:
  AsioGate(absl::Duration patience, Receiver receiver)
      : patience_ms_(static_cast<int>(absl::ToInt64Milliseconds(patience))),
        receiver_(std::move(receiver)) {}

  ~AsioGate() override {
    io_.stop();
    if (thread_.joinable()) thread_.join();
  }

  absl::Status Start(const HostPort& address) {
    const auto admit = [this](tcp::socket socket, int listener) {
      Admit(std::move(socket), listener);
    };
    ASSIGN_OR_RETURN(port_, Listen(io_, address, admit));
    thread_ = std::thread([this] { io_.run(); });
    return absl::OkStatus();
  }

  int port() const override { return port_; }

 private:
  void Admit(tcp::socket socket, int listener) {
    const int descriptor = socket.native_handle();
    if (!MayKeepDescriptor(descriptor, DescriptorUse::kConnection)) return WarnOfRefusal();
    fcntl(descriptor, F_SETFD, FD_CLOEXEC);
    setsockopt(descriptor, IPPROTO_TCP, TCP_USER_TIMEOUT, &patience_ms_, sizeof(patience_ms_));
    boost::system::error_code error;
    socket.set_option(tcp::no_delay(true), error);
    if (!error) socket.native_non_blocking(true, error);
    if (!error) socket.release(error);
    if (!error) receiver_(descriptor, listener);
  }

  void WarnOfRefusal() {
    if (absl::Now() < warned_at_ + kTimeBetweenWarnings) return;
    warned_at_ = absl::Now();
    spdlog::warn("refusing new connections until some close; to allow more, raise `ulimit -n`");
  }

  const int patience_ms_;
  const Receiver receiver_;
  int port_ = 0;
  absl::Time warned_at_ = absl::InfinitePast();  // For the thread alone.
  boost::asio::io_context io_;
  std::thread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ConnectionGate>> ConnectionGate::Open(const HostPort& address,
                                                                     absl::Duration patience,
                                                                     Receiver receiver) {
  auto gate = std::make_unique<AsioGate>(patience, std::move(receiver));
  RETURN_IF_ERROR(gate->Start(address.host == "0.0.0.0" ? HostPort{"::", address.port} : address));
  return gate;
}

}  // namespace stepwell::server
