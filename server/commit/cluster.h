#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <list>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/commit/peer_link.h"
#include "server/replica/context.h"

namespace stepwell::server {

// The lead's view of its followers: which are up, and the tickets that order its requests to them.
// It sends no request until every follower has passed its checks. A lone server has no followers.
// Thread-safe.
class Cluster {
 public:
  struct Responses {
    uint64_t ticket = 0;
    std::vector<peer::Response> by_follower;
  };

  // What the lead does while its followers work. It is run once, whatever happens, and gets the
  // requests' ticket: 0 if none was sent.
  using Meanwhile = absl::FunctionRef<void(uint64_t ticket)>;
  static void Nothing(uint64_t /*ticket*/) {}

  // For as long as it lives, calls `hear` whenever a follower is found to be down, on any thread. A
  // call that such a follower holds up can then tell its client which one it is.
  class Listener {
   public:
    using Hear = std::function<void(const absl::Status& health)>;

    Listener(Cluster& cluster, Hear hear);
    Listener(const Listener&) = delete;
    Listener& operator=(const Listener&) = delete;
    ~Listener();

   private:
    Cluster& cluster_;
    std::optional<std::list<Hear>::iterator> place_;  // None on a server that is alone.
  };

  // `link` may be null for a server that is alone, and must otherwise outlive the cluster.
  Cluster(Context& context, PeerLink* link);

  Context& context() const { return context_; }
  size_t followers() const { return context_.options.shards() - 1; }

  // Greets the followers, and notes what it finds. The first time that all answer, it records their
  // volumes as the cluster's members for good. Blocks briefly.
  void Watch();

  // Why requests cannot be sent, naming the shard. The code is Unavailable if waiting may help.
  absl::Status health() const;
  // As health(), for an error that goes to a client. A client takes any code but Unavailable as
  // final, so before returning one this greets the followers again, which blocks briefly.
  absl::Status ConfirmHealth();
  // For each follower, what is wrong with it.
  std::vector<absl::Status> problems() const;
  // Every shard of a cluster, given the lead's `own` status. The followers' figures are about a
  // second old.
  std::vector<v1::ShardStatus> Survey(const v1::GetStatusResponse& own) const;

  // Counts the starts of followers. A follower that has restarted has no model in memory.
  uint64_t starts() const { return starts_; }
  // Whether a follower wants snapshots now, because it is short of disk or is stopping.
  bool wants_snapshots() const { return wants_snapshots_; }

  // Makes the next request begin an epoch.
  void EndEpoch();

  // Sends `requests`, one for each follower, under one new ticket, and waits for the answers. After
  // a failure, any of them may have been carried out, or may still be. Blocks.
  absl::StatusOr<Responses> Send(std::vector<peer::Request> requests,
                                 Meanwhile meanwhile = Nothing);
  // The same, with one request for all.
  absl::StatusOr<Responses> SendToAll(const peer::Request& request, Meanwhile meanwhile = Nothing);

 private:
  // Returns whether anything has changed.
  bool Greet();
  absl::Status Enrol(const std::vector<absl::StatusOr<peer::Greeting>>& greetings);
  absl::StatusOr<uint64_t> NewTicket();
  bool WorthWaiting(uint64_t starts) const;

  Context& context_;
  PeerLink* const link_;
  std::atomic<uint64_t> starts_ = 0;
  std::atomic<int> sending_ = 0;  // Requests that are under way.
  std::atomic<bool> wants_snapshots_ = false;
  std::atomic<uint64_t> heard_epoch_ = 0;
  std::vector<std::atomic<uint64_t>> boots_;

  absl::Mutex watch_mu_ ABSL_ACQUIRED_BEFORE(problems_mu_);  // Held through a Watch.
  uint64_t watches_ ABSL_GUARDED_BY(watch_mu_) = 0;
  absl::Duration last_greeting_took_ ABSL_GUARDED_BY(watch_mu_);
  mutable absl::Mutex problems_mu_;
  std::vector<v1::GetStatusResponse> statuses_ ABSL_GUARDED_BY(problems_mu_);
  std::vector<absl::Status> problems_ ABSL_GUARDED_BY(problems_mu_);
  absl::Time all_present_at_ ABSL_GUARDED_BY(problems_mu_);

  absl::Mutex listeners_mu_ ABSL_ACQUIRED_BEFORE(problems_mu_);
  std::list<Listener::Hear> listeners_ ABSL_GUARDED_BY(listeners_mu_);

  absl::Mutex tickets_mu_;
  uint64_t next_ticket_ ABSL_GUARDED_BY(tickets_mu_) = 0;  // An epoch's ticket 0 is never used.
};

}  // namespace stepwell::server
