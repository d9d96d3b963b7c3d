#include "server/rounds/coordinator.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "google/protobuf/util/message_differencer.h"
#include "proto/error_detail.h"
#include "server/rounds/awaited.h"
#include "server/rounds/mode.h"

namespace stepwell::server {
namespace {

using google::protobuf::util::MessageDifferencer;

// The first way in which `b` differs from `a`, such as "optimizer.lr: 0.1 -> 0.2". An option that
// is left out equals its default.
std::optional<std::string> Difference(const v1::Hyperparameters& a, const v1::Hyperparameters& b) {
  if (a.SerializeAsString() == b.SerializeAsString()) return std::nullopt;
  std::string report;
  {
    MessageDifferencer differencer;
    differencer.set_message_field_comparison(MessageDifferencer::EQUIVALENT);
    differencer.ReportDifferencesToString(&report);
    if (differencer.Compare(a, b)) return std::nullopt;
  }
  constexpr size_t kLongest = 300;
  report.resize(std::min({report.find('\n'), report.size(), kLongest}));
  return std::string(absl::StripPrefix(report, "modified: "));
}

// The weighted mean of each scalar, over the pushes that have it.
void AverageScalars(const Coordinator::Round& round, v1::Outcome& outcome) {
  std::map<std::string, double> weights;
  auto& scalars = *outcome.mutable_scalars();
  for (const auto& [worker, pending] : round) {
    for (const auto& [name, value] : pending.push.scalars()) weights[name] += pending.weight();
  }
  for (const auto& [worker, pending] : round) {
    for (const auto& [name, value] : pending.push.scalars()) {
      scalars[name] += pending.weight() / weights[name] * value;
    }
  }
}

stored::Stepped::Member& AddMember(stored::Stepped& stepped, const std::string& worker,
                                   const v1::Push& push) {
  stored::Stepped::Member& member = *stepped.add_members();
  member.set_worker(worker);
  member.set_sequence(push.sequence());
  if (push.has_cursor()) member.set_cursor(push.cursor());
  for (const v1::Attachment& attachment : push.attachments()) {
    if (attachment.worker().empty()) continue;
    (*member.add_attachments() = attachment).set_step(stepped.outcome().step());
  }
  return member;
}

size_t Shortfall(size_t wanted, size_t had) { return wanted - std::min(wanted, had); }

}  // namespace

absl::StatusOr<Coordinator::PushState> Coordinator::Lookup(const v1::Session& session,
                                                           uint64_t sequence) const {
  ASSIGN_OR_RETURN(const Roster::Seat* seat, roster_.Find(session.worker(), session.id()));
  const uint64_t committed = seat->stored.sequence();
  if (sequence == 0 || sequence < committed) {
    return InvalidArgument("push ", sequence, " is out of sequence; number the next one ",
                           committed + 1);
  }
  if (sequence == committed) return PushState::kCommitted;
  if (!seat->working()) {
    return InvalidArgument("this worker has closed the model; open it again to go on");
  }
  const auto pending = round_.find(session.worker());
  if (pending == round_.end()) return PushState::kUnknown;
  if (pending->second.push.sequence() == sequence) return PushState::kInRound;
  return InvalidArgument("push ", pending->second.push.sequence(),
                         " is still in its round, so push ", sequence,
                         " cannot join; repeat the first to learn its outcome");
}

v1::Outcome Coordinator::OutcomeFor(const std::string& worker, uint64_t known_contributors) const {
  const Roster::Seat& seat = roster_.seats().at(worker);
  const v1::Outcome& whole = seat.outcome ? *seat.outcome : v1::Outcome::default_instance();
  // To send every worker the list of all would take time in the square of their number.
  const v1::Outcome* const brief =
      &whole == roster_.last_outcome() ? roster_.BriefOutcome(known_contributors) : nullptr;
  v1::Outcome outcome = brief != nullptr ? *brief : whole;
  outcome.set_staleness(seat.stored.staleness());
  outcome.set_applied(std::binary_search(whole.contributors().begin(), whole.contributors().end(),
                                         worker, WorkerOrder()));
  return outcome;
}

uint64_t Coordinator::StalenessOf(const v1::Push& push) const {
  if (!HasLeases(roster_.mode()) || push.skip() || push.held().generation() == 0) return 0;
  return roster_.step() - std::min(roster_.step(), push.held().step());
}

std::optional<v1::Outcome> Coordinator::TurnAway(const v1::Session& session, const v1::Push& push,
                                                 bool sets_a_parameter) {
  const v1::Mode& mode = roster_.mode();
  if (!HasLeases(mode)) return std::nullopt;
  const uint64_t staleness = StalenessOf(push);
  const bool bounded = mode.has_elastic() || mode.asynchronous().has_max_staleness();
  const uint64_t bound = mode.has_elastic() ? 0 : mode.asynchronous().max_staleness();
  const bool behind = push.held().generation() != 0 && push.held().step() < roster_.step();
  const bool late = (bounded && staleness > bound) || (sets_a_parameter && behind);
  if (TurnedAway& last = turned_away_[session.worker()]; push.sequence() > last.sequence) {
    if (!late) {
      last.in_a_row = 0;
      return std::nullopt;
    }
    last = {.sequence = push.sequence(), .in_a_row = last.in_a_row + 1};
  }
  v1::Outcome outcome;
  outcome.set_step(roster_.step());
  outcome.set_staleness(staleness);
  return outcome;
}

uint64_t Coordinator::TurnedAwayInARow(const std::string& worker) const {
  const auto found = turned_away_.find(worker);
  return found == turned_away_.end() ? 0 : found->second.in_a_row;
}

absl::Status Coordinator::Admit(const std::string& worker, v1::Push push) {
  const auto other =
      std::ranges::find_if(round_, [](const auto& entry) { return !entry.second.push.skip(); });
  if (!HasLeases(roster_.mode()) && !push.skip() && other != round_.end()) {
    if (const auto difference =
            Difference(other->second.push.hyperparameters(), push.hyperparameters())) {
      return WithDetail(InvalidArgument("its hyperparameters disagree with those of worker ",
                                        Quoted(other->first), " in this round (", *difference,
                                        "); give every worker the same optimizer and schedule"),
                        v1::ErrorDetail::REASON_OPTIONS_DIFFER);
    }
  }
  const uint64_t staleness = StalenessOf(push);
  // pow may differ between machines. That is harmless, since only the lead computes it, and the log
  // holds the scaled gradient.
  const double scale = std::pow(1 + static_cast<double>(staleness),
                                -roster_.mode().asynchronous().staleness_exponent());
  round_.emplace(worker, Pending{std::move(push), staleness, scale, now_});
  return absl::OkStatus();
}

std::optional<stored::Stepped> Coordinator::PlanStep() const {
  if (!CanClose()) return std::nullopt;
  const Field field = SurveyField();
  stored::Stepped stepped;
  v1::Outcome& outcome = *stepped.mutable_outcome();
  outcome.set_step(roster_.step() + 1);
  const auto vetoes = [](const auto& entry) { return entry.second.push.veto(); };
  outcome.set_vetoed(!HasLeases(roster_.mode()) && std::ranges::any_of(round_, vetoes));
  for (const auto& [worker, pending] : round_) {
    const v1::Push& push = pending.push;
    stored::Stepped::Member& member = AddMember(stepped, worker, push);
    member.set_staleness(pending.staleness);
    if (roster_.mode().has_asynchronous()) {
      member.set_clock(field.ClockOf(roster_.seats().at(worker)) + 1);
    }
    if (push.skip() || outcome.vetoed()) continue;
    if (outcome.contributors().empty()) *stepped.mutable_hyperparameters() = push.hyperparameters();
    outcome.add_contributors(worker);
    outcome.set_staleness(std::max(outcome.staleness(), pending.staleness));
  }
  AverageScalars(round_, outcome);
  return stepped;
}

stored::Stepped Coordinator::PlanBetweenSteps(const std::string& worker,
                                              const v1::Push& push) const {
  stored::Stepped stepped;
  stepped.set_between_steps(true);
  stepped.mutable_outcome()->set_step(roster_.step());
  AddMember(stepped, worker, push);
  return stepped;
}

void Coordinator::Apply(const stored::LogEntry& entry) {
  if (entry.has_stepped()) Apply(entry.stepped());
  if (entry.has_published()) roster_.Apply(entry.published());
  if (entry.has_opened()) Apply(entry.opened());
  if (entry.has_finished()) Apply(entry.finished());
  if (entry.has_rolled_back()) EndSessions();
}

void Coordinator::Apply(const stored::Opened& opened) {
  for (const std::string& worker : {opened.worker(), opened.evicted()}) {
    const auto seat = roster_.seats().find(worker);
    if (seat != roster_.seats().end()) heard_.erase(seat->second.stored.session());
    round_.erase(worker);
    turned_away_.erase(worker);
  }
  roster_.Apply(opened);
}

void Coordinator::Apply(const stored::Finished& finished) {
  round_.erase(finished.worker());
  roster_.Apply(finished);
}

void Coordinator::Apply(const stored::Stepped& stepped) {
  if (!stepped.between_steps()) round_.clear();
  roster_.Apply(stepped);
}

void Coordinator::EndSessions() {
  round_.clear();
  heard_.clear();
  turned_away_.clear();
  roster_.EndSessions();
}

void Coordinator::AdvanceTo(absl::Time now, const Heard& heard) {
  now_ = std::max(now_, now);
  start_ = std::min(start_, now_);
  for (const auto& [session, when] : heard) heard_[session] = std::min(when, now_);
}

absl::Duration Coordinator::TimeToNextChange() const {
  absl::Duration least = GraceLeft();
  if (!HasLeases(roster_.mode())) return least;
  for (const auto& [worker, seat] : roster_.seats()) {
    if (seat.working() && HoldsLease(seat)) least = std::min(least, LeaseLeft(seat));
  }
  return least;
}

absl::Duration Coordinator::LeaseLeft(const Roster::Seat& seat) const {
  if (!HasLeases(roster_.mode())) return absl::InfiniteDuration();
  const auto heard = heard_.find(seat.stored.session());
  return (heard == heard_.end() ? start_ : heard->second) + LeaseOf(roster_.mode()) - now_;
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
  const bool leased = HasLeases(mode) || HasLeases(current);
  const auto own = roster_.seats().find(worker);
  const bool seated = own != roster_.seats().end();
  const bool under_way = !others.empty() || (!leased && seated && IsLive(own->second));
  if (under_way && roster_.NeedsNewRun(worker, mode)) {
    const std::string from = DescribeMode(current);
    const std::string to = DescribeMode(mode);
    return InvalidArgument(
        "the model is in a run of ", from, " with ",
        DescribeWorkers(leased ? others : roster_.Joined()),
        from == to ? ", and has no seat for another" : ", and cannot change to " + to,
        "; open it as they did, or checkpoint and restore it to start a new run");
  }

  stored::Opened opened;
  opened.set_worker(worker);
  opened.set_session(roster_.last_session() + 1);
  *opened.mutable_mode() = mode;
  if (!leased) return opened;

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
    // Finished workers lower the quorum, since they will never push. Lapsed workers do not, since
    // they may come back.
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
  return arrivals[quorum - 1] + absl::Seconds(roster_.mode().elastic().grace()) - now_;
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
  std::vector<std::string> parts;
  if (!silent.empty()) parts.push_back(DescribeWorkers(silent) + " to push");
  if (leased) {
    const auto [able, quorum] = CountTurnout();
    if (const size_t missing = Shortfall(std::max<size_t>(quorum, 1), able); missing > 0) {
      parts.push_back(absl::StrCat(missing, " more worker", missing == 1 ? "" : "s", " to join"));
    }
  } else if (roster_.joined() < roster_.expected()) {
    parts.push_back(DescribeAbsent(roster_.Joined(), roster_.expected()) + " to join");
  }
  return absl::StrJoin(parts, " and ");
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
