#include "client/cpp/connection.h"

#include <grpcpp/channel.h>

#include <algorithm>
#include <cstdlib>
#include <future>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/time/clock.h"
#include "base/locks.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/cpp/client_credentials.h"
#include "proto/edition.h"
#include "proto/error_detail.h"
#include "proto/frame_codec.h"
#include "stepwell/v1/service.pb.h"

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

  ASSIGN_OR_RETURN(const Credentials credentials, CredentialsFor(options));
  RETURN_IF_ERROR(CheckTokenIsSafe(address, credentials, options));
  auto connection = std::make_shared<Connection>(address, options, credentials);
  const absl::Time deadline = absl::Now() + std::min(options.timeout, options.connect_timeout);
  v1::GetClusterResponse layout;
  const absl::Status asked = connection->Ask("GetCluster", v1::GetClusterRequest(), layout,
                                             {.deadline = deadline}, kEntry);
  if (absl::IsDeadlineExceeded(asked)) {
    return Unavailable("no Stepwell server at ", address,
                       "; start stepwell-server, or check the address",
                       credentials.tls() ? " and the certificates" : " and whether it needs TLS",
                       connection->entry_.ProxyAdvice());
  }
  RETURN_IF_ERROR(asked);
  if (layout.edition() < kEdition) {
    return InvalidArgument("the server at ", address, " is older than this client; upgrade it");
  }
  for (const std::string& shard : layout.addresses()) {
    if (!IsHostAndPort(shard)) return BrokenProtocol("a shard's address is ", Quoted(shard));
    RETURN_IF_ERROR(CheckTokenIsSafe(shard, credentials, options));
    connection->cluster_.emplace_back(shard, credentials);
  }
  return connection;
}

Connection::Connection(const std::string& address, const ConnectOptions& options,
                       const Credentials& credentials)
    : timeout_(options.timeout), transport_(options.transport), entry_(address, credentials) {}

Channel& Connection::ChannelTo(size_t shard) const {
  return cluster_.empty() || shard == kEntry ? entry_ : cluster_[shard];
}

std::string Connection::Describe(size_t shard) const {
  if (cluster_.empty()) return "the server at " + address();
  return absl::StrCat("shard ", shard, " at ", cluster_[shard].address());
}

std::unique_ptr<Call> Connection::Start(const std::string& method, size_t shard) const {
  const bool addressed = !cluster_.empty() && shard != kEntry;
  return StartGrpcCall(ChannelTo(shard), method, addressed ? std::optional(shard) : std::nullopt);
}

absl::Status Connection::OnEachShard(Wait& wait, ShardWork work) const {
  std::vector<size_t> all(shards());
  std::iota(all.begin(), all.end(), 0);
  return OnShards(all, wait, work);
}

absl::Status Connection::OnShards(std::span<const size_t> some, Wait& wait, ShardWork work) const {
  std::vector<std::future<absl::Status>> results;
  for (const size_t shard : some) {
    results.push_back(std::async(results.empty() ? std::launch::deferred : std::launch::async,
                                 [work, shard] { return work(shard); }));
  }
  absl::Status failure;
  for (size_t at = 0; at < some.size(); ++at) {
    const size_t shard = some[at];
    absl::Status status = results[at].get();
    if (status == Timeout()) wait.reason = Describe(shard) + ChannelTo(shard).ProxyAdvice();
    if (absl::IsUnavailable(status)) status = Annotate(status, Describe(shard));
    // A refusal is final, whatever else went wrong.
    const bool passing = absl::IsUnavailable(failure) || failure == Timeout();
    if (!status.ok() && (failure.ok() || passing)) failure = std::move(status);
  }
  return failure;
}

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
      return Annotate(status, "the server at ", address(), " is not Stepwell, or is too old");
    }
    if (!absl::IsUnavailable(status)) return status;

    NoteFailure(status);
    last_failure = std::move(status);
    absl::SleepFor(std::min(pause, wait.deadline - absl::Now()));
    pause = std::clamp(2 * pause, kShortestPause, kLongestPause);
  } while (absl::Now() < wait.deadline);
  return DescribeTimeout(wait, last_failure);
}

void Connection::NoteFailure(const absl::Status& status) const {
  if (DetailOf(status).reason() != v1::ErrorDetail::REASON_WRONG_SERVER) return;
  for (Channel& channel : cluster_) channel.LookUpAgain();
}

absl::Status Connection::DescribeTimeout(const Wait& wait, const absl::Status& last_failure) const {
  const std::string timed_out = "timed out after " + absl::FormatDuration(timeout_);
  if (ChannelTo(0).get()->GetState(false) != GRPC_CHANNEL_READY) {
    return Timeout(timed_out, ": ", Describe(0), " is unreachable", ChannelTo(0).ProxyAdvice());
  }
  if (!wait.reason.empty()) {
    // The last attempt may have run out of time before it met the cause.
    return Timeout(timed_out, " waiting for ", wait.reason,
                   last_failure.ok() ? "" : ", after: ", last_failure.message());
  }
  return Timeout(timed_out, " waiting for ", Describe(0),
                 last_failure.ok() ? "" : ", which was unavailable: ", last_failure.message());
}

absl::Status Connection::TryAsk(const std::string& method, const Call::Message& request,
                                Call::Message& response, const Wait& wait, size_t shard) const {
  return Conclude(*Start(method, shard), request, response, wait.deadline);
}

absl::Status Connection::Ask(const std::string& method, const Call::Message& request,
                             Call::Message& response, Wait wait, size_t shard) const {
  return Retry(wait, [&] { return TryAsk(method, request, response, wait, shard); });
}

}  // namespace client
}  // namespace stepwell
