#include "client/cpp/connection.h"

#include <grpcpp/channel.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/support/channel_arguments.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/time/clock.h"
#include "base/locks.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "proto/frame_codec.h"

namespace stepwell {
inline namespace client {
namespace {

constexpr absl::Duration kShortestPause = absl::Milliseconds(10);
constexpr absl::Duration kLongestPause = absl::Milliseconds(250);

bool IsHostAndPort(const std::string& address) {
  const size_t colon = address.rfind(':');
  if (colon == 0 || colon == std::string::npos) return false;
  if (!IsPrintable(address) || address.find_first_of("/ ") != std::string::npos) return false;
  uint32_t port = 0;
  return absl::SimpleAtoi(address.substr(colon + 1), &port) && port > 0 && port <= 65535;
}

bool IsLoopback(const std::string& address) {
  return absl::StartsWith(address, "127.") || absl::StartsWith(address, "localhost:") ||
         absl::StartsWith(address, "[::1]:");
}

std::shared_ptr<grpc::Channel> NewChannel(const std::string& address) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  arguments.SetMaxSendMessageSize(kMaxMessageBytes);
  // Workers in one process should not share a socket, nor each other's back-off.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // gRPC's own retries would hold on to every frame of a push.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  if (IsLoopback(address)) arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);

  // Find a restarted server at once, even if its name now stands for another machine.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 500);
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);

  // Notice a machine that vanishes without closing its sockets.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 20'000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 20'000);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  return grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
}

// gRPC frees its read buffers after every frame, and glibc would hand them back to the kernel only
// to fault them in again. Freeing one large block raises glibc's thresholds for that. Unlike
// mallopt, it leaves alone whatever the application has chosen.
void KeepReadBuffersMapped() {
  void* volatile block = std::malloc(16 * kFrameBytes);
  std::free(block);
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Connection>> Connection::Open(const std::string& address,
                                                                   const ConnectOptions& options) {
  if (!IsHostAndPort(address)) {
    return InvalidArgument("the address ", Quoted(address),
                           " is not HOST:PORT, such as 127.0.0.1:7450");
  }
  if (std::min(options.timeout, options.connect_timeout) <= absl::ZeroDuration()) {
    return InvalidArgument("timeouts must be positive");
  }
  KeepReadBuffersMapped();
  TurnOffDeadlockDetection();

  auto connection = std::make_shared<const Connection>(address, options);
  const absl::Time deadline = absl::Now() + std::min(options.timeout, options.connect_timeout);
  if (!connection->channel_->WaitForConnected(absl::ToChronoTime(deadline))) {
    return Unavailable("no Stepwell server at ", address,
                       "; start stepwell-server, or check the address");
  }
  return connection;
}

Connection::Connection(std::string address, const ConnectOptions& options)
    : address_(std::move(address)),
      timeout_(options.timeout),
      transport_(options.transport),
      channel_(NewChannel(address_)) {}

Wait Connection::StartWait() const { return {.deadline = absl::Now() + timeout_}; }

absl::Status Connection::Retry(Wait& wait, absl::FunctionRef<absl::Status()> attempt) const {
  absl::Status last_failure;
  absl::Duration pause = absl::ZeroDuration();
  do {
    wait.reason.clear();
    absl::Status status = attempt();
    // A Timeout without a message is the call's own, and not the server's.
    if (status == Timeout()) break;
    if (absl::IsUnimplemented(status)) {
      return Annotate(status, "the server at ", address_, " is not Stepwell, or is too old");
    }
    if (!absl::IsUnavailable(status)) return status;

    last_failure = std::move(status);
    absl::SleepFor(std::min(pause, wait.deadline - absl::Now()));
    pause = std::clamp(2 * pause, kShortestPause, kLongestPause);
  } while (absl::Now() < wait.deadline);
  return DescribeTimeout(wait, last_failure);
}

absl::Status Connection::DescribeTimeout(const Wait& wait, const absl::Status& last_failure) const {
  const std::string timed_out = "timed out after " + absl::FormatDuration(timeout_);
  if (channel_->GetState(false) != GRPC_CHANNEL_READY) {
    return Timeout(timed_out, ": the server at ", address_, " is unreachable");
  }
  if (!wait.reason.empty()) return Timeout(timed_out, " waiting for ", wait.reason);
  return Timeout(timed_out, " waiting for the server at ", address_,
                 last_failure.ok() ? "" : ", which was unavailable: ", last_failure.message());
}

absl::Status Connection::TryAsk(const std::string& method, const Call::Message& request,
                                Call::Message& response, const Wait& wait) const {
  const std::unique_ptr<Call> call = Start(method);
  RETURN_IF_ERROR(call->WriteLast(request, wait.deadline));
  RETURN_IF_ERROR(call->Read(response, wait.deadline));
  call->AwaitEnd(wait.deadline);
  return absl::OkStatus();
}

absl::Status Connection::Ask(const std::string& method, const Call::Message& request,
                             Call::Message& response, Wait wait) const {
  return Retry(wait, [&] { return TryAsk(method, request, response, wait); });
}

}  // namespace client
}  // namespace stepwell
