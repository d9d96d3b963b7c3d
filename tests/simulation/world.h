#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "tests/simulation/arbiter.h"
#include "tests/simulation/copy_link.h"
#include "tests/simulation/fate.h"
#include "tests/simulation/machine.h"

namespace stepwell::simulation {

// How many copies each shard has. With one, there is no arbiter.
struct Copying {
  size_t copies = 1;
  int min_copies = 1;
};

// Real leads, followers and standbys on one thread, and the network between them and their clients.
class World final : private server::PeerLink {
 public:
  World(Fate& fate, size_t shards, server::Durability durability, Copying copying = {});

  size_t shards() const { return addressed_.size(); }
  bool journaling() const { return options_.durability == server::Durability::kJournal; }

  // The server that last got a message for that shard. Call these while handling a message, or
  // after Mend has succeeded.
  server::Catalog& lead() { return *addressed_[0]->lead(); }
  server::Follower& follower(size_t shard) { return *addressed_[shard]->follower(); }
  storage::Volume& volume(size_t shard) { return addressed_[shard]->disk().volume(); }

  // Runs `handle` on any server that believes it is the shard's primary, unless there is none or
  // the message is lost. The answer may be lost too. A duplicate may be handled at any later time,
  // so `handle` must own all that it uses.
  absl::Status Deliver(size_t shard, const std::function<absl::Status()>& handle);
  // Like Deliver, but the message is never duplicated or delayed.
  absl::Status Call(size_t shard, const std::function<absl::Status()>& handle);

  // Lets one thing happen by itself: a late message, a restart, a full or a lost disk, a partition,
  // a jump of a clock, or a turn of a background thread.
  void Stir();
  // Ends every partition, gives every disk its room back, restarts whatever is down or has a failed
  // disk, and gives the background threads a turn. Returns whether every shard then has one
  // primary, with all its standbys in sync.
  bool Mend();

  void Pass(absl::Duration time) { now_ += time; }

  // The ticket of the latest decision that a follower has been sent.
  uint64_t last_decision() const { return last_decision_; }

 private:
  struct Late {
    size_t shard;
    std::function<absl::Status()> handle;
  };

  std::vector<absl::StatusOr<peer::Greeting>> Greet(const peer::GreetRequest& request,
                                                    absl::Duration patience) override;
  std::vector<absl::StatusOr<peer::Response>> Send(
      std::span<const peer::Request> requests, absl::FunctionRef<void()> meanwhile,
      absl::FunctionRef<bool()> worth_waiting) override;
  absl::StatusOr<peer::Response> SendOne(size_t shard, const peer::Request& request);

  Machine& AnyOf(size_t shard) { return machines_[shard * copies_ + fate_.Below(copies_)]; }
  bool NeedsRestart(Machine& machine) const;
  absl::Status RunOn(size_t shard, const std::function<absl::Status()>& handle);
  void DeliverLate(bool to_lead_too);
  // Delivers all of a shard's late messages at once, as a stalled connection does when it recovers.
  void DeliverAllLate(size_t shard);

  void StirCopies(Machine& machine);
  void TickCopies();
  // Whether a shard would keep a copy that is in sync without that machine's disk.
  bool CanLose(Machine& lost);

  Fate& fate_;
  const size_t copies_;
  server::ModelOptions options_;
  absl::Time now_;
  FickleArbiter arbiter_;
  std::vector<Late> late_;
  LateShipments late_shipments_;
  std::deque<Machine> machines_;
  std::vector<Machine*> addressed_;  // By shard: where its latest message went.
  uint64_t ids_ = 0;
  uint64_t last_ticket_ = 0;
  uint64_t last_decision_ = 0;
};

}  // namespace stepwell::simulation
