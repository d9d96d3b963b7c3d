#include "client/cpp/connection.h"

#include <grpcpp/channel.h>

#include <algorithm>
#include <cstdlib>
#include <future>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "base/locks.h"
#include "base/status_macros.h"
#include "client/cpp/client_credentials.h"
#include "proto/frame_codec.h"

namespace stepwell {
inline namespace client {
namespace {

constexpr absl::Duration kShortestPause = absl::Milliseconds(10);
constexpr absl::Duration kLongestPause = absl::Milliseconds(250);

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
  if (std::min(options.timeout, options.connect_timeout) <= absl::ZeroDuration()) {
    return InvalidArgument("timeouts must be positive");
  }
  KeepReadBuffersMapped();
  TurnOffDeadlockDetection();

  ASSIGN_OR_RETURN(const Credentials credentials, CredentialsFor(options));
  auto connection = std::make_shared<Connection>(address, options, credentials);
  const absl::Time deadline = absl::Now() + std::min(options.timeout, options.connect_timeout);
  RETURN_IF_ERROR(connection->routes_.Discover(address, deadline));
  return connection;
}

Connection::Connection(std::string address, const ConnectOptions& options,
                       const Credentials& credentials)
    : address_(std::move(address)),
      timeout_(options.timeout),
      connect_timeout_(options.connect_timeout),
      transport_(options.transport),
      routes_(options, credentials) {}

std::string Connection::Describe(size_t shard) const {
  return absl::StrCat(routes_.is_cluster() ? absl::StrCat("shard ", shard) : "the server", " at ",
                      routes_.Find(shard).address);
}

std::string Connection::ProxyAdvice(size_t shard) const {
  const Routes::Route route = routes_.Find(shard);
  return route.channel.ok() ? (*route.channel)->ProxyAdvice() : "";
}

std::unique_ptr<Call> Connection::Start(const std::string& method, size_t shard) const {
  const bool addressed = routes_.is_cluster() && shard < shards();
  return StartGrpcCall(routes_.To(shard), method, addressed ? std::optional(shard) : std::nullopt);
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
    if (status == Timeout()) wait.reason = Describe(shard) + ProxyAdvice(shard);
    if (absl::IsUnavailable(status)) status = Annotate(status, Describe(shard));
    // Prefer an error that a retry would not cure to Unavailable or Timeout from another shard.
    const bool transient = absl::IsUnavailable(failure) || failure == Timeout();
    if (!status.ok() && (failure.ok() || transient)) failure = std::move(status);
  }
  return failure;
}

Wait Connection::StartWait() const { return {.deadline = absl::Now() + timeout_}; }

Wait Connection::StartShortWait() const {
  return {.deadline = absl::Now() + std::min(connect_timeout_, timeout_ / 2)};
}

absl::Status Connection::Retry(Wait& wait, absl::FunctionRef<absl::Status()> attempt) const {
  absl::Status last_failure;
  absl::Duration pause = absl::ZeroDuration();
  do {
    wait.reason.clear();
    absl::Status status = attempt();
    // A Timeout without a message means that our deadline passed. The server's have messages.
    if (status == Timeout()) break;
    if (status.ok() && !last_failure.ok()) routes_.NoteRecovery();
    if (!absl::IsUnavailable(status)) return ExplainUnimplemented(status, address_);

    last_failure = std::move(status);
    absl::SleepFor(std::min(pause, wait.deadline - absl::Now()));
    pause = std::clamp(2 * pause, kShortestPause, kLongestPause);
  } while (absl::Now() < wait.deadline);
  return DescribeTimeout(wait, last_failure);
}

absl::Status Connection::NotYet(const std::string& why) const {
  absl::Status status = Unavailable(why);
  routes_.NoteFailure(status);
  return status;
}

absl::Status Connection::DescribeTimeout(const Wait& wait, const absl::Status& last_failure) const {
  const std::string timed_out = "timed out after " + absl::FormatDuration(timeout_);
  const Routes::Route lead = routes_.Find(0);
  if (lead.channel.ok() && (*lead.channel)->get()->GetState(false) != GRPC_CHANNEL_READY) {
    return Timeout(timed_out, ": ", Describe(0), " is unreachable", ProxyAdvice(0));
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
