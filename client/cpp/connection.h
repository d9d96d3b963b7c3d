#pragma once

#include <algorithm>
#include <cstddef>
#include <deque>
#include <limits>
#include <memory>
#include <span>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/cpp/grpc_call.h"
#include "proto/channel.h"
#include "stepwell/client.h"

namespace stepwell {
inline namespace client {

// The time that one of the user's calls has, over all its RPCs and their retries.
struct Wait {
  absl::Time deadline;
  // From the server's latest Waiting message. Empty if the server is not waiting for anyone.
  std::string reason;
};

// Channels to every shard of a cluster, or to a server that is alone. They reconnect by themselves.
// Thread-safe.
class Connection {
 public:
  // Asks the server at `address` for the others. Unavailable if it does not answer in time.
  static absl::StatusOr<std::shared_ptr<const Connection>> Open(const std::string& address,
                                                                const ConnectOptions& options);

  Connection(const std::string& address, const ConnectOptions& options,
             const Credentials& credentials);

  const std::string& address() const { return entry_.address(); }
  size_t shards() const { return std::max<size_t>(cluster_.size(), 1); }
  Transport transport() const { return transport_; }

  Wait StartWait() const;

  // Shard 0 is the lead. kEntry is the server whose address the user gave.
  static constexpr size_t kEntry = std::numeric_limits<size_t>::max();
  std::unique_ptr<Call> Start(const std::string& method, size_t shard = 0) const;

  // Runs `work` for every shard at once, and returns the failure that says the most, if any.
  using ShardWork = absl::FunctionRef<absl::Status(size_t shard)>;
  absl::Status OnEachShard(Wait& wait, ShardWork work) const;
  // The same for some of them. The first is served on the calling thread.
  absl::Status OnShards(std::span<const size_t> some, Wait& wait, ShardWork work) const;

  // Repeats `attempt` while it is Unavailable. At the deadline, the Timeout says who was awaited.
  absl::Status Retry(Wait& wait, absl::FunctionRef<absl::Status()> attempt) const;

  // Looks the shards' names up again if the wrong server answered. Retry does this itself.
  void NoteFailure(const absl::Status& status) const;

  // One attempt at a unary RPC.
  absl::Status TryAsk(const std::string& method, const Call::Message& request,
                      Call::Message& response, const Wait& wait, size_t shard = 0) const;

  // A unary RPC, with retries.
  absl::Status Ask(const std::string& method, const Call::Message& request, Call::Message& response,
                   Wait wait, size_t shard = 0) const;

 private:
  Channel& ChannelTo(size_t shard) const;
  std::string Describe(size_t shard) const;
  absl::Status DescribeTimeout(const Wait& wait, const absl::Status& last_failure) const;

  const absl::Duration timeout_;
  const Transport transport_;
  mutable Channel entry_;
  mutable std::deque<Channel> cluster_;  // Empty for a server that is alone. Fixed after Open.
};

}  // namespace client
}  // namespace stepwell
