#include "tests/simulation/world.h"

#include <algorithm>
#include <string>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"

namespace stepwell::simulation {

World::World(Fate& fate, size_t shards, server::Durability durability, Copying copying)
    : fate_(fate), copies_(copying.copies), arbiter_(fate) {
  options_.durability = durability;
  options_.manual = true;
  options_.idle_after = absl::ZeroDuration();
  options_.clock = [this] { return now_; };
  for (size_t shard = 0; shard < shards; ++shard) {
    options_.cluster.push_back(absl::StrCat("server-", shard, ":7450"));
  }
  for (size_t index = 0; index < shards * copies_; ++index) {
    Machine::Settings settings{.models = options_, .link = this};
    settings.models.shard = index / copies_;
    if (copies_ > 1) {
      settings.copy = {
          .lease = kLease, .min_copies = copying.min_copies, .new_id = [this] { return ++ids_; }};
      settings.dial = [this, index](const std::string& address) {
        return NewCopyLink(fate_, late_shipments_, machines_[index],
                           machines_[std::stoul(address)]);
      };
    }
    Machine& machine = machines_.emplace_back(fate, index, std::move(settings), arbiter_);
    if (index % copies_ == 0) addressed_.push_back(&machine);
  }
}

// A server that is a copy reopens a failed disk by itself.
bool World::NeedsRestart(Machine& machine) const {
  return !machine.is_up() || (copies_ == 1 && !machine.disk().volume().health().ok());
}

absl::Status World::RunOn(size_t shard, const std::function<absl::Status()>& handle) {
  const size_t first = copies_ > 1 ? fate_.Below(copies_) : 0;
  for (size_t tried = 0; tried < copies_; ++tried) {
    Machine& machine = machines_[shard * copies_ + (first + tried) % copies_];
    if (!machine.serves()) continue;
    addressed_[shard] = &machine;
    return machine.Run([&] {
      // Like the real service, confirm that this is the primary before refusing a call.
      absl::Status status = handle();
      const bool refused =
          !status.ok() && !absl::IsUnavailable(status) && !absl::IsCancelled(status);
      if (refused && shard == 0) RETURN_IF_ERROR(machine.lead()->context().Confirm());
      return status;
    });
  }
  return Unavailable("it is down");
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

void World::DeliverAllLate(size_t shard) {
  for (Late& message : std::exchange(late_, {})) {
    if (message.shard == shard) {
      RunOn(shard, message.handle).IgnoreError();
    } else {
      late_.push_back(std::move(message));
    }
  }
}

std::vector<absl::StatusOr<peer::Greeting>> World::Greet(const peer::GreetRequest& request,
                                                         absl::Duration /*patience*/) {
  std::vector<absl::StatusOr<peer::Greeting>> greetings(shards());
  for (size_t shard = 1; shard < shards(); ++shard) {
    const absl::Status status = Call(shard, [&] {
      greetings[shard] = follower(shard).Greet(request);
      return absl::OkStatus();
    });
    if (!status.ok()) greetings[shard] = status;
  }
  return greetings;
}

absl::StatusOr<peer::Response> World::SendOne(size_t shard, const peer::Request& request) {
  last_ticket_ = request.ticket();
  if (request.point().has_decision()) last_decision_ = request.point().decision().ticket();
  const auto response = std::make_shared<peer::Response>();
  const absl::Status status = Deliver(shard, [this, shard, request, response] {
    peer::Request arrived = request;
    if (fate_.removed == Removed::kLateRequestsAreRefused && request.has_prepare_step() &&
        request.ticket() < last_ticket_) {
      arrived.set_ticket(last_ticket_ + 1);
    }
    addressed_[shard]->disk().SetLogSyncs(fate_.removed != Removed::kVotesAreDurable ||
                                          !server::Prepares(request));
    ASSIGN_OR_RETURN(*response, follower(shard).Handle(arrived));
    return absl::OkStatus();
  });
  // The vote on an upload says nothing that the lead needs, so silence can pass for one.
  if (fate_.removed == Removed::kEveryVoteIsNeeded && request.has_prepare_upload())
    return *response;
  RETURN_IF_ERROR(status);
  return *response;
}

std::vector<absl::StatusOr<peer::Response>> World::Send(
    std::span<const peer::Request> requests, absl::FunctionRef<void()> meanwhile,
    absl::FunctionRef<bool()> /*worth_waiting*/) {
  std::vector<absl::StatusOr<peer::Response>> responses;
  const size_t caller = addressed_[0]->index();
  const size_t lead_turn = fate_.Below(requests.size());
  for (size_t shard = 1; shard <= requests.size(); ++shard) {
    if (shard - 1 == lead_turn) meanwhile();
    responses.push_back(SendOne(shard, requests[shard - 1]));
    // The world does not stand still between a vote and its decision.
    if (fate_.Below(8) == 0) DeliverLate(/*to_lead_too=*/false);
    if (fate_.Strikes("follower restarted in mid-change")) AnyOf(shard).Restart();
    if (server::Prepares(requests[shard - 1]) && fate_.Below(2) == 0) DeliverAllLate(shard);
    if (fate_.Strikes("lead killed between followers")) throw Crash{caller};
  }
  return responses;
}

bool World::CanLose(Machine& lost) {
  const peer::Group group = arbiter_.group(lost.shard());
  return std::ranges::any_of(machines_, [&](Machine& other) {
    const auto label =
        other.shard() == lost.shard() && &other != &lost ? other.label() : std::nullopt;
    return label && server::RoleIn(group, label->id()) != v1::ReplicationStatus::ROLE_CATCHING_UP;
  });
}

void World::StirCopies(Machine& machine) {
  now_ += kLease / 4;
  arbiter_.Stir();
  if (!late_shipments_.empty() && fate_.Below(3) == 0) {
    for (const auto& arrive : std::exchange(late_shipments_, {})) arrive();
  }
  if (fate_.Below(3) == 0) machine.frozen = machine.line().cut = false;
  if (fate_.Strikes("server frozen", 3)) {
    machine.frozen = true;
    now_ += kLease;
  }
  if (fate_.Strikes("arbiter cut off", 2)) machine.line().cut = true;
  if (fate_.Strikes("clock jumped", 3))
    machine.clock_error += kLease * (static_cast<int>(fate_.Below(5)) - 2);
  if (fate_.Strikes("switchover", 2)) machine.Tick(/*hand_over=*/true);
  if (fate_.Strikes("disk at risk", 4) && CanLose(machine)) {
    // A late swap or shipment could take the other copy out of sync, and this loss would then be a
    // second fault.
    arbiter_.DropLateSwaps();
    late_shipments_.clear();
    fate_.Note("disk lost");
    machine.Wipe();
    if (fate_.Below(2) == 0) machine.Restart();
  }
  TickCopies();
}

void World::TickCopies() {
  for (Machine& machine : machines_) {
    for (size_t left = fate_.calm() ? 1 : fate_.Below(4); left > 0; --left) machine.Tick();
  }
}

void World::Stir() {
  Machine& machine = machines_[fate_.Below(machines_.size())];
  if (NeedsRestart(machine) || fate_.Strikes("server restarted")) machine.Restart();
  machine.disk().Stir();
  if (copies_ > 1) StirCopies(machine);
  if (fate_.Below(4) == 0) DeliverLate(/*to_lead_too=*/true);
  RunOn(0, [&] {
    if (shards() > 1 && fate_.Below(3) > 0) lead().Watch();
    if (fate_.Below(3) == 0) lead().Tend();
    return absl::OkStatus();
  }).IgnoreError();
}

bool World::Mend() {
  for (Machine& machine : machines_) {
    machine.disk().MakeRoom();
    machine.frozen = machine.line().cut = false;
    if (NeedsRestart(machine)) machine.Restart();
  }
  if (copies_ > 1) {
    now_ += kLease / 4;
    TickCopies();
  }
  RunOn(0, [&] {
    if (shards() > 1) lead().Watch();
    lead().Tend();
    return absl::OkStatus();
  }).IgnoreError();

  size_t primaries = 0;
  for (Machine& machine : machines_) {
    if (machine.copy() != nullptr && !machine.copy()->in_service()) return false;
    if (!machine.serves()) continue;
    addressed_[machine.shard()] = &machine;
    ++primaries;
  }
  return primaries == shards();
}

}  // namespace stepwell::simulation
