#include "tests/simulation/world.h"

#include <string>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"

namespace stepwell::simulation {

World::World(Fate& fate, size_t shards, server::Durability durability)
    : fate_(fate), followers_(shards) {
  options_.durability = durability;
  options_.manual = true;
  options_.idle_after = absl::ZeroDuration();
  options_.clock = [this] { return now_; };
  for (size_t shard = 0; shard < shards; ++shard) {
    options_.cluster.push_back(absl::StrCat("server-", shard, ":7450"));
    disks_.emplace_back(fate, shard);
  }
}

void World::Kill(size_t shard) {
  if (shard == 0) {
    lead_.reset();
  } else {
    followers_[shard].reset();
  }
  disks_[shard].Close();
}

void World::Restart(size_t shard) {
  Kill(shard);
  spdlog::debug("shard {} starts", shard);
  absl::Status status;
  try {
    status = Start(shard);
  } catch (const Crash&) {
    return;
  }
  if (status.ok()) return;
  if (fate_.calm()) throw Violation("Progress: a server cannot start: " + status.ToString());
  if (absl::IsUnavailable(status) || absl::IsResourceExhausted(status)) return;
  throw Violation("Durable: " + status.ToString());
}

absl::Status World::Start(size_t shard) {
  RETURN_IF_ERROR(disks_[shard].Open());
  server::ModelOptions options = options_;
  options.shard = shard;
  options.at_point = [this, shard](server::Point point) { Pass(shard, point); };
  if (shard == 0) {
    ASSIGN_OR_RETURN(lead_, server::Catalog::Start(volume(0), options, observer_, this));
  } else {
    ASSIGN_OR_RETURN(followers_[shard], server::Follower::Start(volume(shard), options, observer_));
  }
  return absl::OkStatus();
}

void World::Pass(size_t shard, server::Point point) {
  if (shard == 0 && fate_.removed == Removed::kDecisionsAreDurable) {
    disks_[0].SetLogSyncs(point != server::Point::kVoted);
  }
  if (fate_.Strikes(shard == 0 ? "lead killed in mid-change" : "follower killed in mid-change")) {
    throw Crash{shard};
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
      greetings[shard] = followers_[shard]->Greet(request);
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
    disks_[shard].SetLogSyncs(fate_.removed != Removed::kVotesAreDurable ||
                              !server::Prepares(request));
    ASSIGN_OR_RETURN(*response, followers_[shard]->Handle(arrived));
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
  const size_t lead_turn = fate_.Below(requests.size());
  for (size_t shard = 1; shard <= requests.size(); ++shard) {
    if (shard - 1 == lead_turn) meanwhile();
    responses.push_back(SendOne(shard, requests[shard - 1]));
    // The world does not stand still between a vote and its decision.
    if (fate_.Below(8) == 0) DeliverLate(/*to_lead_too=*/false);
    if (fate_.Strikes("follower restarted in mid-change")) Restart(shard);
    if (server::Prepares(requests[shard - 1]) && fate_.Below(2) == 0) DeliverAllLate(shard);
    if (fate_.Strikes("lead killed between followers")) throw Crash{0};
  }
  return responses;
}

void World::Stir() {
  const size_t shard = fate_.Below(shards());
  if (NeedsRestart(shard) || fate_.Strikes("server restarted")) {
    Restart(shard);
  }
  disks_[shard].Stir();
  if (fate_.Below(4) == 0) DeliverLate(/*to_lead_too=*/true);
  RunOn(0, [&] {
    if (shards() > 1 && fate_.Below(3) > 0) lead_->Watch();
    if (fate_.Below(3) == 0) lead_->Tend();
    return absl::OkStatus();
  }).IgnoreError();
}

void World::Mend() {
  for (size_t shard = 0; shard < shards(); ++shard) {
    disks_[shard].MakeRoom();
    if (NeedsRestart(shard)) Restart(shard);
  }
  RunOn(0, [&] {
    if (shards() > 1) lead_->Watch();
    lead_->Tend();
    return absl::OkStatus();
  }).IgnoreError();
}

}  // namespace stepwell::simulation
