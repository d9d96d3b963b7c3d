#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <future>
#include <limits>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "client/cpp/grpc_call.h"
#include "proto/channel.h"
#include "stepwell/client.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell {
inline namespace client {

// Knows which server has each shard, and follows a shard from one primary to the next. When a call
// fails or waits, it sends each server a GetCluster call (a "question") in the background, so that
// a silent server holds up nothing. Thread-safe.
class Routes {
 public:
  // In place of a shard: the first to answer of the servers that the user gave.
  static constexpr size_t kEntry = std::numeric_limits<size_t>::max();
  // In place of a shard: a server that has answered lately, and if possible a copy of the lead.
  static constexpr size_t kAnyone = kEntry - 1;

  // Where a shard's calls go at present.
  struct Route {
    std::string address;
    // An error if the address is malformed, or the token may not go there.
    absl::StatusOr<std::shared_ptr<Channel>> channel;
    uint64_t term = 0;
  };

  Routes(ConnectOptions options, Credentials credentials);
  // Blocks for a moment, until the questions under way have been given up.
  ~Routes();

  // Asks all of `addresses`, which has commas between them, for the layout, and returns once one
  // has told it. Unavailable if none does in time. It must succeed, once, before any other call.
  absl::Status Discover(const std::string& addresses, absl::Time deadline);

  size_t shards() const { return shard_count_; }
  bool is_cluster() const { return is_cluster_; }
  bool has_arbiter() const { return has_arbiter_; }

  Route Find(size_t shard) const;

  // For one call, which must not outlive this.
  std::unique_ptr<Destination> To(size_t shard);

  // Looks for new primaries if `status` is Unavailable. Does not block.
  void NoteFailure(const absl::Status& status);

  // For a call that succeeded after failing. Servers that had no arbiter may have restarted with
  // one, which this finds out. Does not block.
  void NoteRecovery();

 private:
  class ToShard;

  struct Server {
    std::string address;
    absl::StatusOr<std::shared_ptr<Channel>> channel;
    bool given = false;
    // When an answer last listed it, or came from it.
    absl::Time named_at;

    // From its latest answer. The term is 0 unless it said that it is the primary.
    absl::Time answered_at = absl::InfinitePast();
    size_t shard = 0;
    uint64_t primary_in_term = 0;
    // Why its latest question failed, if asking again would not help.
    absl::Status refusal;

    bool is_being_asked = false;
    std::future<void> question;
  };

  struct Shard {
    uint64_t term = 0;
    // The primary under the address that it advertises, and the entry that calls use. The two
    // differ if the user gave another address that reaches the same primary.
    Server* advertised = nullptr;
    Server* server = nullptr;
  };

  Server& Know(const std::string& address) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Ask(Server& server, absl::Time deadline) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Does nothing if they were asked less than `gap` ago.
  void AskAll(absl::Duration gap) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void ForgetDeparted() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status Learn(Server& from, const v1::GetClusterResponse& answer)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void LearnCopies(Server& from, size_t index, const v1::GetClusterResponse::Copies& copies)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // OK if every shard can be called. Unavailable if no server has answered or refused.
  absl::Status Usable() const ABSL_SHARED_LOCKS_REQUIRED(mu_);
  bool Discovered() const ABSL_SHARED_LOCKS_REQUIRED(mu_);

  const ConnectOptions options_;
  const Credentials credentials_;
  std::atomic<size_t> shard_count_ = 0;
  std::atomic<bool> is_cluster_ = false;
  std::atomic<bool> has_arbiter_ = false;
  std::atomic<bool> closing_ = false;

  mutable absl::Mutex mu_;
  std::map<std::string, Server> servers_ ABSL_GUARDED_BY(mu_);
  std::vector<Shard> shards_ ABSL_GUARDED_BY(mu_);
  Server* entry_ ABSL_GUARDED_BY(mu_) = nullptr;
  absl::Time asked_at_ ABSL_GUARDED_BY(mu_) = absl::InfinitePast();
  absl::Time answered_at_ ABSL_GUARDED_BY(mu_) = absl::InfinitePast();
};

}  // namespace client
}  // namespace stepwell
