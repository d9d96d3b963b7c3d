#include "server/rounds/coordinator.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/strip.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "google/protobuf/util/message_differencer.h"
#include "proto/error_detail.h"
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

v1::Outcome Coordinator::OutcomeFor(const std::string& worker) const {
  const Roster::Seat& seat = roster_.seats().at(worker);
  v1::Outcome outcome = seat.outcome ? *seat.outcome : v1::Outcome();
  outcome.set_staleness(seat.stored.staleness());
  outcome.set_applied(std::binary_search(outcome.contributors().begin(),
                                         outcome.contributors().end(), worker, WorkerOrder()));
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
  // Only the lead works this out, and what it scales is journaled, so libm can do no harm here.
  const double scale = std::pow(1 + static_cast<double>(staleness),
                                -roster_.mode().asynchronous().staleness_exponent());
  round_.emplace(worker, Pending{std::move(push), staleness, scale, leases_.now()});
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

void Coordinator::Apply(const stored::Opened& opened) {
  for (const std::string& worker : {opened.worker(), opened.evicted()}) {
    const auto seat = roster_.seats().find(worker);
    if (seat != roster_.seats().end()) leases_.End(seat->second.stored.session());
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
  leases_.EndAll();
  turned_away_.clear();
  roster_.EndSessions();
}

}  // namespace stepwell::server
