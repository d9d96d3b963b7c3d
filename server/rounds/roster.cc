#include "server/rounds/roster.h"

#include <algorithm>

#include "base/errors.h"
#include "server/rounds/attachment_list.h"

namespace stepwell::server {
namespace {

constexpr auto kAbsent = stored::Seat::STANDING_ABSENT;
constexpr auto kActive = stored::Seat::STANDING_ACTIVE;
constexpr auto kFinished = stored::Seat::STANDING_FINISHED;
constexpr auto kReturning = stored::Seat::STANDING_RETURNING;

void StartSession(Roster::Seat& seat, uint64_t session) {
  seat.stored.set_session(session);
  seat.stored.clear_sequence();
}

}  // namespace

Roster::Roster(const stored::Rounds& saved)
    : mode_(saved.mode()), last_session_(saved.last_session()) {
  std::map<uint64_t, std::shared_ptr<const v1::Outcome>> outcomes;
  for (const v1::Outcome& outcome : saved.outcomes()) {
    outcomes[outcome.step()] = std::make_shared<v1::Outcome>(outcome);
  }
  last_outcome_ = outcomes[saved.step()];
  for (const stored::Seat& seat : saved.seats()) {
    seats_[seat.worker()] = {seat, outcomes[seat.step()]};
  }
  Recount();
}

stored::Rounds Roster::Save() const {
  stored::Rounds saved;
  saved.set_step(step());
  *saved.mutable_mode() = mode_;
  saved.set_last_session(last_session_);
  std::map<uint64_t, const v1::Outcome*> outcomes;
  if (last_outcome_) outcomes[step()] = last_outcome_.get();
  for (const auto& [worker, seat] : seats_) {
    *saved.add_seats() = seat.stored;
    if (seat.outcome) outcomes[seat.outcome->step()] = seat.outcome.get();
  }
  for (const auto& [step, outcome] : outcomes) *saved.add_outcomes() = *outcome;
  return saved;
}

std::vector<std::string> Roster::Joined() const {
  std::vector<std::string> joined;
  for (const auto& [worker, seat] : seats_) {
    if (seat.stored.standing() != kAbsent) joined.push_back(worker);
  }
  return joined;
}

bool Roster::NeedsNewRun(const std::string& worker, const v1::Mode& mode) const {
  if (mode.kind_case() != mode_.kind_case()) return true;
  if (HasLeases(mode)) return false;
  const auto seat = seats_.find(worker);
  const bool stranger = seat == seats_.end() || seat->second.stored.standing() == kAbsent;
  return finished() || mode.sync().workers() != expected() || (stranger && full());
}

absl::StatusOr<const Roster::Seat*> Roster::Find(const std::string& worker,
                                                 uint64_t session) const {
  if (session > last_session_) {
    return StateLost("the server has no record of this worker's session, so its data directory is ",
                     "older than the job; put back the right one, or open the model again");
  }
  const auto seat = seats_.find(worker);
  if (seat == seats_.end() || session == 0 || seat->second.stored.session() != session) {
    return Fenced("this worker has opened the model again elsewhere, which ends this handle; ",
                  "give each process a worker name of its own");
  }
  return &seat->second;
}

void Roster::Apply(const stored::Opened& opened) {
  if (const bool afresh = NeedsNewRun(opened.worker(), opened.mode()); afresh || opened.new_run()) {
    for (auto& [worker, seat] : seats_) {
      // A worker that has only lapsed may come back, and is welcome in any run of its mode.
      if (afresh || !seat.working()) seat.stored.set_standing(kAbsent);
      seat.stored.clear_clock();
    }
  }
  mode_ = opened.mode();
  seats_.erase(opened.evicted());
  Seat& seat = seats_[opened.worker()];
  seat.stored.set_worker(opened.worker());
  if (seat.stored.standing() == kAbsent || HasLeases(mode_)) seat.stored.set_standing(kActive);
  if (seat.stored.standing() == kFinished) seat.stored.set_standing(kReturning);
  seat.stored.set_clock(std::max(seat.stored.clock(), opened.clock()));
  last_session_ = opened.session();
  StartSession(seat, opened.session());
  seat.stored.set_process(opened.process());
  Recount();
  if (full()) {
    std::erase_if(seats_,
                  [](const auto& entry) { return entry.second.stored.standing() == kAbsent; });
  }
}

void Roster::Apply(const stored::Finished& finished) {
  seats_[finished.worker()].stored.set_standing(kFinished);
  // A script that opens the model twice in a row may reopen it before its peers have closed it
  // once. Had it reopened a moment later, it would have started the next run. Start that run now,
  // or it would train alone.
  if (full() && Count(kActive) == 0 && Count(kReturning) > 0) {
    Restand(kFinished, kAbsent);
    Restand(kReturning, kActive);
  }
  Recount();
}

void Roster::SetLastOutcome(const v1::Outcome& outcome) {
  if (same_since_ == 0 ||
      !std::ranges::equal(outcome.contributors(), last_outcome_->contributors())) {
    same_since_ = outcome.step();
  }
  last_outcome_ = std::make_shared<v1::Outcome>(outcome);
  brief_outcome_ = outcome;
  brief_outcome_.clear_contributors();
  brief_outcome_.set_same_contributors(true);
}

void Roster::Apply(const stored::Stepped& stepped) {
  if (!stepped.between_steps()) SetLastOutcome(stepped.outcome());
  for (const stored::Stepped::Member& member : stepped.members()) {
    Seat& seat = seats_[member.worker()];
    seat.stored.set_sequence(member.sequence());
    if (member.has_cursor()) seat.stored.set_cursor(member.cursor());
    ApplyChanges(*seat.stored.mutable_attachments(), member.attachments());
    if (stepped.between_steps()) continue;
    seat.outcome = last_outcome_;
    seat.stored.set_standing(kActive);
    seat.stored.set_step(step());
    seat.stored.set_staleness(member.staleness());
    seat.stored.set_clock(member.clock());
  }
}

void Roster::Apply(const stored::Published& published) {
  v1::Outcome outcome;
  outcome.set_step(published.version());
  SetLastOutcome(outcome);
}

bool Roster::WasFirstInStep(const std::string& worker) const {
  const auto first = std::ranges::find_if(seats_, [&](const auto& entry) {
    return entry.second.stored.step() == step() && entry.second.stored.standing() != kAbsent;
  });
  // An imported model's last step had none of these workers.
  return (first == seats_.end() ? seats_.begin() : first)->first == worker;
}

void Roster::EndSessions() {
  for (auto& [worker, seat] : seats_) StartSession(seat, 0);
}

size_t Roster::Count(stored::Seat::Standing standing) const {
  return std::ranges::count(seats_, standing,
                            [](const auto& entry) { return entry.second.stored.standing(); });
}

void Roster::Restand(stored::Seat::Standing from, stored::Seat::Standing to) {
  for (auto& [worker, seat] : seats_) {
    if (seat.stored.standing() == from) seat.stored.set_standing(to);
  }
}

void Roster::Recount() {
  working_ = Count(kActive) + Count(kReturning);
  joined_ = working_ + Count(kFinished);
}

}  // namespace stepwell::server
