#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/cpp/call.h"
#include "client/cpp/routes.h"
#include "stepwell/client.h"

namespace stepwell {
inline namespace client {

// The time that one of the user's calls has, over all its RPCs and their retries.
struct Wait {
  absl::Time deadline;
  // From the server's latest Waiting message. Empty if the server is not waiting for anyone.
  std::string reason;
};

// Channels to every shard of a cluster, or to a server that is alone. They reconnect by themselves,
// and follow each shard's primary. Thread-safe.
class Connection {
 public:
  // Asks the servers in the list `address` for the others. Unavailable if none answers in time.
  static absl::StatusOr<std::shared_ptr<const Connection>> Open(const std::string& address,
                                                                const ConnectOptions& options);

  Connection(std::string address, const ConnectOptions& options, const Credentials& credentials);

  const std::string& address() const { return address_; }
  size_t shards() const { return routes_.shards(); }
  bool has_arbiter() const { return routes_.has_arbiter(); }
  Transport transport() const { return transport_; }
  // Whether the lead is reached by a loopback address.
  bool IsLocal() const { return IsLoopback(routes_.Find(0).address); }

  Wait StartWait() const;
  // A wait of the connect timeout, or of half the call's timeout if that is less, which leaves the
  // caller time for a fallback.
  Wait StartShortWait() const;

  // Starts a call to a shard's primary. Shard 0 is the lead. `shard` may also be Routes::kEntry or
  // Routes::kAnyone.
  std::unique_ptr<Call> Start(const std::string& method, size_t shard = 0) const;

  // Runs `work` for every shard at once, and returns any failure. One that is final takes
  // precedence over Unavailable and Timeout.
  using ShardWork = absl::FunctionRef<absl::Status(size_t shard)>;
  absl::Status OnEachShard(Wait& wait, ShardWork work) const;
  // The same for some of them. The first is served on the calling thread.
  absl::Status OnShards(std::span<const size_t> some, Wait& wait, ShardWork work) const;

  // Repeats `attempt` while it is Unavailable. At the deadline, the Timeout says who was awaited.
  absl::Status Retry(Wait& wait, absl::FunctionRef<absl::Status()> attempt) const;

  // For an attempt whose answer came from the wrong copy. Looks for a new primary, and returns
  // Unavailable.
  absl::Status NotYet(const std::string& why) const;

  // One attempt at a unary RPC.
  absl::Status TryAsk(const std::string& method, const Call::Message& request,
                      Call::Message& response, const Wait& wait, size_t shard = 0) const;

  // A unary RPC, with retries.
  absl::Status Ask(const std::string& method, const Call::Message& request, Call::Message& response,
                   Wait wait, size_t shard = 0) const;

 private:
  std::string Describe(size_t shard) const;
  std::string ProxyAdvice(size_t shard) const;
  absl::Status DescribeTimeout(const Wait& wait, const absl::Status& last_failure) const;

  const std::string address_;
  const absl::Duration timeout_;
  const absl::Duration connect_timeout_;
  const Transport transport_;
  mutable Routes routes_;
};

}  // namespace client
}  // namespace stepwell
