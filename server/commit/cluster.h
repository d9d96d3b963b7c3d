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

// The lead's followers, as a whole: who is there, and the tickets that put its requests in
// sequence. It sends no request until it has checked all of them. A server that is alone has none.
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

  // While it lives, hears of each follower that is found to be down, on any thread. A call that is
  // held up by one can so tell its client which.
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

  // Greets the followers, and notes what it finds. The first time that all are there, their volumes
  // become this cluster's for good. Blocks briefly.
  void Watch();

  // Why requests cannot be sent, naming the shard. Unavailable unless waiting cannot mend it.
  absl::Status health() const;
  // The same for a client, which takes any code but Unavailable as final. Before returning such a
  // code it greets the followers again, which blocks briefly.
  absl::Status ConfirmHealth();
  // For each follower, what is wrong with it.
  std::vector<absl::Status> problems() const;
  // Every shard of a cluster, given the lead's `own` status. The followers' figures are about a
  // second old.
  std::vector<v1::ShardStatus> Survey(const v1::GetStatusResponse& own) const;

  // Rises whenever a follower is seen to have started, and so to have forgotten its memory.
  uint64_t starts() const { return starts_; }
  // Whether a follower needs snapshots before their time.
  bool wants_snapshots() const { return wants_snapshots_; }

  // Makes the next request begin an epoch.
  void EndEpoch();

  // Addresses `requests`, one for each follower, gives them one new ticket, and has them all
  // carried out. After a failure any of them may have been, or may be yet. Blocks.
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
  uint64_t next_ticket_ ABSL_GUARDED_BY(tickets_mu_) = 0;  // The first of an epoch is never given.
};

}  // namespace stepwell::server
