#include "server/rounds/coordinator.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/strip.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "google/protobuf/util/message_differencer.h"
#include "server/rounds/awaited.h"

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
  for (const auto& [worker, push] : round) {
    for (const auto& [name, value] : push.scalars()) weights[name] += WeightOf(push);
  }
  for (const auto& [worker, push] : round) {
    for (const auto& [name, value] : push.scalars()) {
      scalars[name] += WeightOf(push) / weights[name] * value;
    }
  }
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
  if (pending->second.sequence() == sequence) return PushState::kInRound;
  return InvalidArgument("push ", pending->second.sequence(), " is still in its round, so push ",
                         sequence, " cannot join; repeat the first to learn its outcome");
}

v1::Outcome Coordinator::OutcomeFor(const std::string& worker) const {
  v1::Outcome outcome = *roster_.seats().at(worker).outcome;
  outcome.set_applied(std::binary_search(outcome.contributors().begin(),
                                         outcome.contributors().end(), worker, WorkerOrder()));
  return outcome;
}

absl::Status Coordinator::Admit(const std::string& worker, v1::Push push) {
  const auto other =
      std::ranges::find_if(round_, [](const auto& entry) { return !entry.second.skip(); });
  if (!push.skip() && other != round_.end()) {
    if (const auto difference =
            Difference(other->second.hyperparameters(), push.hyperparameters())) {
      return InvalidArgument("its hyperparameters disagree with those of worker ",
                             Quoted(other->first), " in this round (", *difference,
                             "); give every worker the same optimizer and schedule");
    }
  }
  round_.emplace(worker, std::move(push));
  return absl::OkStatus();
}

std::optional<stored::Stepped> Coordinator::PlanStep() const {
  if (round_.empty() || !roster_.full() || round_.size() < roster_.working()) return std::nullopt;
  stored::Stepped stepped;
  v1::Outcome& outcome = *stepped.mutable_outcome();
  outcome.set_step(roster_.step() + 1);
  for (const auto& [worker, push] : round_) {
    stored::Stepped::Member& member = *stepped.add_members();
    member.set_worker(worker);
    member.set_sequence(push.sequence());
    if (push.has_cursor()) member.set_cursor(push.cursor());
    if (push.skip()) continue;
    if (outcome.contributors().empty()) *stepped.mutable_hyperparameters() = push.hyperparameters();
    outcome.add_contributors(worker);
  }
  AverageScalars(round_, outcome);
  return stepped;
}

std::string Coordinator::DescribeAwaited() const {
  std::vector<std::string> silent;
  for (const auto& [worker, seat] : roster_.seats()) {
    if (seat.working() && !round_.contains(worker)) silent.push_back(worker);
  }
  return server::DescribeAwaited(roster_.Joined(), silent, roster_.expected());
}

void Coordinator::Apply(const stored::Opened& opened) {
  round_.erase(opened.worker());
  roster_.Apply(opened);
}

void Coordinator::Apply(const stored::Finished& finished) {
  round_.erase(finished.worker());
  roster_.Apply(finished);
}

void Coordinator::Apply(const stored::Stepped& stepped) {
  round_.clear();
  roster_.Apply(stepped);
}

void Coordinator::EndSessions() {
  round_.clear();
  roster_.EndSessions();
}

}  // namespace stepwell::server
