#include "tests/simulation/world.h"

#include <string>
#include <utility>

namespace stepwell::simulation {

World::World(Fate& fate, size_t shards, server::Durability durability)
    : fate_(fate), followers_(shards) {
  options_.durability = durability;
  options_.manual = true;
  options_.idle_after = absl::ZeroDuration();
  options_.clock = [this] { return now_; };
  for (size_t shard = 0; shard < shards; ++shard) {
    options_.cluster.push_back(absl::StrCat("server-", shard, ":7450"));
    disks_.emplace_back(fate, shard == 0 || fate.removed != Removed::kVotesAreDurable);
  }
}

void World::Kill(size_t shard) {
  if (shard == 0) {
    lead_.reset();
  } else {
    followers_[shard].reset();
  }
}

void World::Restart(size_t shard) {
  Kill(shard);
  disks_[shard].Reopen();
  server::ModelOptions options = options_;
  options.shard = shard;
  options.at_point = [this, shard](server::Point /*point*/) {
    if (fate_.Strikes(shard == 0 ? "lead killed in mid-change" : "follower killed in mid-change")) {
      throw Crash{shard};
    }
  };
  if (shard > 0) {
    followers_[shard] = server::Follower::Start(disks_[shard], options, observer_).value();
    return;
  }
  auto lead = server::Catalog::Recover(disks_[0], options, observer_, this);
  if (lead.ok()) {
    lead_ = *std::move(lead);
  } else if (disks_[0].health().ok()) {
    throw Violation("Durable: " + lead.status().ToString());
  }
}

absl::Status World::RunOn(size_t shard, const std::function<absl::Status()>& handle) {
  if (!IsUp(shard)) return Unavailable("it is down");
  try {
    return handle();
  } catch (const Crash& crash) {
    if (crash.shard != shard) throw;
  }
  Kill(shard);
  return Unavailable("it died");
}

absl::Status World::Call(size_t shard, const std::function<absl::Status()>& handle) {
  if (fate_.Strikes("message lost")) return Unavailable("the message was lost");
  const absl::Status status = RunOn(shard, handle);
  return fate_.Strikes("answer lost") ? Unavailable("the answer was lost") : status;
}

absl::Status World::Deliver(size_t shard, const std::function<absl::Status()>& handle) {
  if (fate_.Strikes("message duplicated", 2)) late_.push_back({shard, handle});
  if (!fate_.Strikes("message delayed")) return Call(shard, handle);
  late_.push_back({shard, handle});
  return Unavailable("the call timed out");
}

void World::DeliverLate(bool to_lead_too) {
  if (late_.empty()) return;
  const auto chosen = late_.begin() + static_cast<ptrdiff_t>(fate_.Below(late_.size()));
  if (chosen->shard == 0 && !to_lead_too) return;
  const Late message = std::move(*chosen);
  late_.erase(chosen);
  RunOn(message.shard, message.handle).IgnoreError();
}

std::vector<absl::StatusOr<peer::Greeting>> World::Greet(const peer::GreetRequest& request) {
  std::vector<absl::StatusOr<peer::Greeting>> greetings(shards());
  for (size_t shard = 1; shard < shards(); ++shard) {
    const absl::Status status = Call(shard, [&] {
      greetings[shard] = followers_[shard]->Greet(request);
      return absl::OkStatus();
    });
    if (!status.ok()) greetings[shard] = status;
  }
  return greetings;
}

absl::StatusOr<peer::Response> World::SendOne(size_t shard, const peer::Request& order) {
  last_ticket_ = order.ticket();
  if (order.has_anchor()) last_decision_ = order.anchor().decision().ticket();
  const auto report = std::make_shared<peer::Response>();
  RETURN_IF_ERROR(Deliver(shard, [this, shard, order, report] {
    peer::Request arrived = order;
    if (fate_.removed == Removed::kLateOrdersAreRefused && order.has_step() &&
        order.ticket() < last_ticket_) {
      arrived.set_ticket(last_ticket_ + 1);
    }
    ASSIGN_OR_RETURN(*report, followers_[shard]->Obey(arrived));
    return absl::OkStatus();
  }));
  return *report;
}

std::vector<absl::StatusOr<peer::Response>> World::Send(std::span<const peer::Request> orders,
                                                      absl::FunctionRef<void()> meanwhile,
                                                      absl::FunctionRef<bool()> /*worth_waiting*/) {
  std::vector<absl::StatusOr<peer::Response>> reports;
  const size_t lead_turn = fate_.Below(orders.size());
  for (size_t shard = 1; shard <= orders.size(); ++shard) {
    if (shard - 1 == lead_turn) meanwhile();
    reports.push_back(SendOne(shard, orders[shard - 1]));
    // The world does not stand still between a vote and its decision.
    if (fate_.Below(8) == 0) DeliverLate(/*to_lead_too=*/false);
    if (fate_.Strikes("follower restarted in mid-change")) Restart(shard);
    if (fate_.Strikes("lead killed between followers")) throw Crash{0};
  }
  return reports;
}

void World::Stir() {
  const size_t shard = fate_.Below(shards());
  if (!IsUp(shard) || !disks_[shard].health().ok() || fate_.Strikes("server restarted")) {
    Restart(shard);
  }
  if (fate_.Below(4) == 0) DeliverLate(/*to_lead_too=*/true);
  RunOn(0, [&] {
    if (shards() > 1 && fate_.Below(3) > 0) lead_->Watch();
    if (fate_.Below(3) == 0) lead_->Tend();
    return absl::OkStatus();
  }).IgnoreError();
}

void World::Mend() {
  for (size_t shard = 0; shard < shards(); ++shard) {
    if (!IsUp(shard) || !disks_[shard].health().ok()) Restart(shard);
  }
  RunOn(0, [&] {
    if (shards() > 1) lead_->Watch();
    lead_->Tend();
    return absl::OkStatus();
  }).IgnoreError();
}

}  // namespace stepwell::simulation
