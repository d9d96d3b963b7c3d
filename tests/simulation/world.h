#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "server/catalog/catalog.h"
#include "server/commit/follower.h"
#include "tests/simulation/disk.h"
#include "tests/simulation/fate.h"

namespace stepwell::simulation {

// A real lead and real followers on one thread, and the network between them and their clients.
class World final : private server::PeerLink {
 public:
  World(Fate& fate, size_t shards, server::Durability durability);

  size_t shards() const { return disks_.size(); }
  bool journaling() const { return options_.durability == server::Durability::kJournal; }
  storage::Volume& volume(size_t shard) { return disks_[shard].volume(); }

  // For a message that has arrived at a server, which is therefore up.
  server::Catalog& lead() { return *lead_; }
  server::Follower& follower(size_t shard) { return *followers_[shard]; }

  // Runs `handle` on a shard, unless it is down or the message is lost. The answer may be lost too,
  // and a copy may be handled at any later time, so `handle` must own all that it uses.
  absl::Status Deliver(size_t shard, const std::function<absl::Status()>& handle);
  // As above, with no copies.
  absl::Status Call(size_t shard, const std::function<absl::Status()>& handle);

  // Lets one thing happen by itself: a late message, a restart, a full disk, or a turn of a
  // background thread.
  void Stir();
  // Gives every disk its room back, restarts whatever is down or has a failed disk, and gives the
  // background threads a turn.
  void Mend();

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

  bool IsUp(size_t shard) const {
    return shard == 0 ? lead_ != nullptr : followers_[shard] != nullptr;
  }
  bool NeedsRestart(size_t shard) { return !IsUp(shard) || !volume(shard).health().ok(); }
  absl::Status RunOn(size_t shard, const std::function<absl::Status()>& handle);
  void DeliverLate(bool to_lead_too);
  // As a connection does that had stalled.
  void DeliverAllLate(size_t shard);
  void Kill(size_t shard);
  void Restart(size_t shard);
  absl::Status Start(size_t shard);
  void Pass(size_t shard, server::Point point);

  Fate& fate_;
  server::ModelOptions options_;
  server::Observer observer_;
  std::deque<Disk> disks_;
  std::unique_ptr<server::Catalog> lead_;
  std::vector<std::unique_ptr<server::Follower>> followers_;  // By shard.
  std::vector<Late> late_;
  absl::Time now_;
  uint64_t last_ticket_ = 0;
  uint64_t last_decision_ = 0;
};

}  // namespace stepwell::simulation
