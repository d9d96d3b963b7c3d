// Who counts in a round, and who waits for whom: all that the modes differ in.

#include <algorithm>
#include <vector>

#include "base/errors.h"
#include "server/rounds/awaited.h"
#include "server/rounds/coordinator.h"
#include "server/rounds/mode.h"

namespace stepwell::server {
namespace {

size_t Shortfall(size_t wanted, size_t had) { return wanted - std::min(wanted, had); }

}  // namespace

void Coordinator::AdvanceTo(absl::Time now, const absl::flat_hash_set<uint64_t>& heard) {
  leases_.AdvanceTo(now);
  if (heard.empty()) return;
  for (const auto& [worker, seat] : roster_.seats()) {
    if (heard.contains(seat.stored.session())) leases_.Renew(seat.stored.session());
  }
}

bool Coordinator::HoldsLease(const Roster::Seat& seat) const {
  const v1::Mode& mode = roster_.mode();
  return !HasLeases(mode) || leases_.Holds(seat.stored.session(), LeaseOf(mode));
}

bool Coordinator::IsLive(const Roster::Seat& seat) const {
  return seat.working() && seat.stored.session() != 0 &&
         (HoldsLease(seat) || round_.contains(seat.stored.worker()));
}

bool Coordinator::finished() const {
  if (!HasLeases(roster_.mode())) return roster_.finished();
  // A restore ends every session, and their workers have one lease in which to open again.
  const auto expected = [&](const auto& entry) {
    const Roster::Seat& seat = entry.second;
    return IsLive(seat) || (seat.working() && HoldsLease(seat));
  };
  return roster_.joined() > roster_.working() && std::ranges::none_of(roster_.seats(), expected);
}

absl::StatusOr<stored::Opened> Coordinator::PlanOpen(const std::string& worker,
                                                     const v1::Mode& mode,
                                                     size_t most_seats) const {
  const v1::Mode& current = roster_.mode();
  if (!HasLeases(mode) && !HasLeases(current)) return roster_.PlanSyncOpen(worker, mode);

  std::vector<std::string> others;
  const stored::Seat* oldest = nullptr;
  for (const auto& [name, seat] : roster_.seats()) {
    if (name == worker) continue;
    if (IsLive(seat)) {
      others.push_back(name);
    } else if (oldest == nullptr || seat.stored.step() < oldest->step()) {
      oldest = &seat.stored;
    }
  }
  if (mode.kind_case() != current.kind_case() && !others.empty()) {
    return InvalidArgument(
        "the model is in a run of ", DescribeMode(current), " with ", DescribeWorkers(others),
        ", and cannot change to ", DescribeMode(mode),
        "; open it as they did, or checkpoint and restore it to start a new run");
  }

  stored::Opened opened = roster_.NextSession(worker, mode);
  const auto own = roster_.seats().find(worker);
  const bool seated = own != roster_.seats().end();
  opened.set_new_run(finished() && !(seated && own->second.working()));
  if (!opened.new_run() && mode.has_asynchronous()) opened.set_clock(SurveyField().slowest);
  if (!seated && roster_.seats().size() >= most_seats) {
    if (oldest == nullptr) return ResourceExhausted("the model has ", most_seats, " live workers");
    opened.set_evicted(oldest->worker());
  }
  return opened;
}

Coordinator::Field Coordinator::SurveyField() const {
  const v1::Mode::Async& options = roster_.mode().asynchronous();
  if (!options.has_max_ahead()) return {};
  uint64_t front = 0;
  for (const auto& [worker, seat] : roster_.seats()) front = std::max(front, seat.stored.clock());
  const uint64_t lead = std::min(options.max_ahead(), front);

  // The front may be one push past the bound: the push whose answer is being held.
  Field field{.floor = Shortfall(front, lead + 1), .slowest = front};
  for (const auto& [worker, seat] : roster_.seats()) {
    if (IsLive(seat)) field.slowest = std::min(field.slowest, field.ClockOf(seat));
  }
  field.limit = field.slowest + lead;
  return field;
}

bool Coordinator::IsHeldBack(const std::string& worker) const {
  return roster_.mode().asynchronous().has_max_ahead() &&
         SurveyField().HoldsBack(roster_.seats().at(worker));
}

Coordinator::Turnout Coordinator::CountTurnout() const {
  const Field field = SurveyField();
  const size_t able = std::ranges::count_if(roster_.seats(), [&](const auto& entry) {
    return round_.contains(entry.first) || (IsLive(entry.second) && !field.HoldsBack(entry.second));
  });
  if (roster_.mode().has_elastic()) {
    // Those that have finished will never make up the number. Those that have lapsed may.
    const size_t least = roster_.mode().elastic().min_workers();
    const size_t finished = roster_.joined() - roster_.working();
    return {able, std::max(std::min(least, able), Shortfall(least, finished))};
  }
  const size_t wanted = roster_.mode().asynchronous().pushes_per_step();
  return {able, std::min(wanted, able + Shortfall(wanted, roster_.joined()))};
}

absl::Duration Coordinator::GraceLeft() const {
  if (!roster_.mode().has_elastic() || round_.empty()) return absl::InfiniteDuration();
  const size_t quorum = CountTurnout().quorum;
  if (round_.size() < quorum) return absl::InfiniteDuration();
  std::vector<absl::Time> arrivals;
  arrivals.reserve(round_.size());
  for (const auto& [worker, pending] : round_) arrivals.push_back(pending.arrived);
  std::ranges::sort(arrivals);
  return arrivals[quorum - 1] + absl::Seconds(roster_.mode().elastic().grace()) - leases_.now();
}

bool Coordinator::CanClose() const {
  if (round_.empty()) return false;
  if (!HasLeases(roster_.mode())) return roster_.full() && round_.size() >= roster_.working();
  const auto [able, quorum] = CountTurnout();
  if (round_.size() < quorum) return false;
  return !roster_.mode().has_elastic() || round_.size() == able ||
         GraceLeft() <= absl::ZeroDuration();
}

std::string Coordinator::DescribeAwaited() const {
  const bool leased = HasLeases(roster_.mode());
  const Field field = SurveyField();
  std::vector<std::string> silent;
  for (const auto& [worker, seat] : roster_.seats()) {
    const bool able = leased ? IsLive(seat) && !field.HoldsBack(seat) : seat.working();
    if (able && !round_.contains(worker)) silent.push_back(worker);
  }
  if (!leased) return server::DescribeAwaited(roster_.Joined(), silent, roster_.expected());
  const auto [able, quorum] = CountTurnout();
  return DescribeAwaitedQuorum(silent, Shortfall(std::max<size_t>(quorum, 1), able));
}

std::string Coordinator::DescribeLaggards() const {
  const Field field = SurveyField();
  std::vector<std::string> laggards;
  for (const auto& [worker, seat] : roster_.seats()) {
    if (IsLive(seat) && field.ClockOf(seat) == field.slowest) laggards.push_back(worker);
  }
  return DescribeWorkers(laggards) + " to catch up";
}

}  // namespace stepwell::server
