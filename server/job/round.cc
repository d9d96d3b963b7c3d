#include "server/job/round.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/job/attachments.h"
#include "server/job/gradient_edits.h"
#include "server/job/hyperparameters.h"
#include "server/job/left_behind.h"
#include "server/rounds/mode.h"
#include "server/tables/shortages.h"

namespace stepwell::server {
namespace {

// Outside Sync, how many steps a worker may miss and still be told which rows they changed.
constexpr size_t kStepsOfTouchedRows = 256;

// What a worker keeps on the server is copied into its push, the log entry, a snapshot's manifest
// and the encodings of those. Up to a small size for each worker, the server's allowance covers
// that.
constexpr uint64_t kCopiesOfWorkerState = 6;
constexpr uint64_t kUncountedWorkerBytes = uint64_t{2} << 20;

// Null for a push that has nothing on any shard, which followers do not keep.
StagedValues* ValuesOf(const v1::Push& push, StagedValues& values) {
  return push.skip() && values.empty() ? nullptr : &values;
}

template <typename PushOrSeat>
uint64_t WorkerBytes(const PushOrSeat& holder) {
  uint64_t bytes = holder.cursor().size();
  for (const v1::Attachment& each : holder.attachments()) bytes += each.data().size();
  return bytes;
}

}  // namespace

Round::Round(Context& context, Coordinator& coordinator, Committer& committer,
             const BlobStore& blobs)
    : context_(context),
      coordinator_(coordinator),
      committer_(committer),
      blobs_(blobs),
      workers_memory_(context.workspace.budget) {
  // Rows may have been written since the last step.
  touched_rows_.NoteWrite(coordinator.roster().step());
}

absl::StatusOr<Round::Admission> Round::Admit(const v1::Session& session, v1::Push push,
                                              std::unique_ptr<StagedValues> values,
                                              const absl::Status& room) {
  ASSIGN_OR_RETURN(const auto known, coordinator_.Lookup(session, push.sequence()));
  if (known != Coordinator::PushState::kUnknown) return Admission{.retry = true};

  // This may be the retry of a commit that is in doubt, which must not be told that it was refused.
  if (context_.journaling()) RETURN_IF_ERROR(context_.volume.health());
  if (!push.between_steps()) {
    const bool sets_a_parameter =
        values->SetsAParameter() ||
        std::ranges::any_of(push.attachments(), &v1::Attachment::parameter);
    if (std::optional<v1::Outcome> late = coordinator_.TurnAway(session, push, sets_a_parameter)) {
      context_.observer.OnPushTurnedAway(header().name());
      WarnIfLeftBehind(header().name(), coordinator_, session.worker());
      return Admission{.turned_away = std::move(late)};
    }
  }
  RETURN_IF_ERROR(room);
  RETURN_IF_ERROR(Check(session, push, *values));
  if (push.between_steps()) {
    RETURN_IF_ERROR(CommitBetweenSteps(session.worker(), push, *values));
    return Admission();
  }
  RETURN_IF_ERROR(coordinator_.Admit(session.worker(), std::move(push)));
  staged_[session.worker()] = std::move(values);
  const absl::Time now = absl::Now();
  if (staged_.size() == 1) pace_.round_since = pushed_at_ = now;
  push_gap_ = now - std::exchange(pushed_at_, now);
  context_.Pass(Point::kStaged);
  return Admission();
}

absl::Status Round::Check(const v1::Session& session, v1::Push& push, const StagedValues& values) {
  RETURN_IF_ERROR(blobs_.Locate(session, push));
  // Between steps, the changes may be ignored, so they are checked only once they are chosen.
  if (!push.between_steps()) RETURN_IF_ERROR(CheckChanges(push.attachments(), push.amendments()));
  const stored::Seat& seat = coordinator_.roster().seats().at(session.worker()).stored;
  RETURN_IF_ERROR(CheckRoomForChanges(seat.attachments(), push.attachments(), seat.worker()));
  const std::shared_ptr<const Replica::Summary> now = committer_.replica().summary();
  RETURN_IF_ERROR(SettleHyperparameters(push, header().hyperparameters(), *now->tensors));
  if (WorkerBytes(push) > kUncountedWorkerBytes / kMaxWorkers) {
    RETURN_IF_ERROR(ReserveForWorkers(push));
  }
  if (!context_.journaling()) return absl::OkStatus();
  // The commit checks again, but by then a refusal would cost the whole round.
  const uint64_t dense = now->value_bytes * (values.sets() == nullptr ? 1 : 2);
  return context_.disk.CheckRoom(dense + values.rows().bytes(), "this step");
}

absl::Status Round::ReserveForWorkers(const v1::Push& push) {
  uint64_t kept = 0;
  uint64_t pushed = WorkerBytes(push);
  for (const auto& [worker, seat] : coordinator_.roster().seats()) kept += WorkerBytes(seat.stored);
  for (const auto& [worker, pending] : coordinator_.round()) pushed += WorkerBytes(pending.push);
  const uint64_t needed = kCopiesOfWorkerState *
                          (std::max({kept, pushed, kUncountedWorkerBytes}) - kUncountedWorkerBytes);
  workers_memory_.ShrinkTo(needed);
  if (workers_memory_.TryGrow(needed - workers_memory_.bytes())) return absl::OkStatus();
  return ShortOfMemory("the workers' cursors and small attachments need ", FormatBytes(needed),
                       " of memory, which is not free; ", kRaiseMemoryLimit,
                       ", or keep less in them");
}

absl::Status Round::CheckChanges(
    const Attachments& attachments,
    const google::protobuf::RepeatedPtrField<v1::Amendment>& amendments) const {
  RETURN_IF_ERROR(CheckRoomForChanges(header().attachments(), attachments, ""));
  if (amendments.empty()) return CheckNamesAreFree(attachments, *tensors());
  ASSIGN_OR_RETURN(const TensorListRef amended, tensors()->Amended(amendments));
  return CheckNamesAreFree(attachments, *amended);
}

absl::StatusOr<bool> Round::IsCommitted(const v1::Session& session, uint64_t sequence) const {
  ASSIGN_OR_RETURN(const auto known, coordinator_.Lookup(session, sequence));
  if (known != Coordinator::PushState::kUnknown) return known == Coordinator::PushState::kCommitted;
  return last_failure_.ok() ? Unavailable("the push was dropped; send it again") : last_failure_;
}

void Round::Withdraw(const std::string& worker) {
  staged_.erase(worker);
  if (staged_.empty()) pace_.idle_since = absl::Now();
}

void Round::StartOver() {
  coordinator_.AbortRound();
  staged_.clear();
  last_failure_ = absl::OkStatus();
}

bool Round::CloseIfReady(std::string_view last_worker) {
  std::optional<stored::Stepped> stepped = coordinator_.PlanStep();
  if (!stepped) return false;
  ResolveSchedule(*stepped);
  pace_.dropped = TakeStep(*std::move(stepped), last_worker);
  if (!pace_.dropped.ok()) {
    if (pace_.dropped != last_failure_) {  // Workers try again several times a second.
      spdlog::warn("model {} could not take a step: {}", Quoted(header().name()),
                   std::string(pace_.dropped.message()));
    }
    coordinator_.AbortRound();
    last_failure_ = pace_.dropped;
    context_.observer.OnRoundDropped(header().name());
  }
  staged_.clear();
  return true;
}

Committer::Member Round::MemberFor(const std::string& worker, const v1::Push& push,
                                   const Contribution& contribution) const {
  return {worker, coordinator_.roster().seats().at(worker).stored.session(), push.sequence(),
          contribution};
}

absl::Status Round::TakeStep(stored::Stepped stepped, std::string_view last_worker) {
  const absl::Time start = absl::Now();
  RETURN_IF_ERROR(CheckRoomForMembers(coordinator_.roster(), stepped));
  RETURN_IF_ERROR(committer_.replica().AwaitBacklog());
  Committer::Step step{.stepped = std::move(stepped)};
  // The sync is put off only if a push closed the round, since its call is sure to await it.
  // Outside Sync, others may push meanwhile and share it.
  if (!last_worker.empty()) {
    step.syncing = HasLeases(coordinator_.roster().mode()) ? Replica::Syncing::kLater
                                                           : Replica::Syncing::kLaterIfLarge;
  }
  std::vector<const v1::Push*> pushes;
  std::vector<Contribution> contributions;
  std::vector<uint64_t> staleness;
  bool wants_touched = false;
  for (const auto& [worker, pending] : coordinator_.round()) {
    const v1::Push& push = *pushes.emplace_back(&pending.push);
    const bool counts = !push.skip() && !step.stepped.outcome().vetoed();
    contributions.push_back({ValuesOf(push, *staged_.at(worker)), pending.weight(), pending.scale,
                             counts, push.complete()});
    step.members.push_back(MemberFor(worker, push, contributions.back()));
    if (counts) staleness.push_back(pending.staleness);
    wants_touched |= push.encoding().touched();
  }
  v1::Update::Touched touched;
  if (wants_touched) step.touched = &touched;

  const absl::Duration idle = pace_.round_since - pace_.idle_since;
  // The step before may have been waiting for the disk through some of that time.
  const absl::Duration syncing =
      std::clamp(committer_.replica().log_writer()->synced_at() - pace_.idle_since,
                 absl::ZeroDuration(), std::max(idle, absl::ZeroDuration()));
  StepReport report{.compute = idle - syncing,
                    .wait = start - pace_.round_since,
                    .prepare = absl::Now() - start,
                    .commit = syncing,
                    .last_worker = last_worker,
                    .last_worker_delay = push_gap_,
                    .staleness = staleness};
  ASSIGN_OR_RETURN(stored::LogEntry entry, Commit(std::move(step), pushes, report));
  const Roster& roster = coordinator_.roster();
  if (wants_touched) {
    touched_rows_.Add(roster.step(), std::move(touched),
                      HasLeases(roster.mode()) ? kStepsOfTouchedRows : 0);
  }
  pace_.idle_since = start + report.prepare + (report.commit - syncing) + report.apply;
  // Options that applied to no parameter would only mislead whoever is shown them.
  v1::Hyperparameters& used = *entry.mutable_stepped()->mutable_hyperparameters();
  if (GroupsCoverAll(used, *tensors())) used.clear_optimizer();
  report.hyperparameters = &used;
  report.outcome = &entry.stepped().outcome();
  context_.observer.OnStep(header().name(), report);
  if (committer_.diverged()) {
    spdlog::error("model {} diverged at step {}: a value overflowed; restore a checkpoint",
                  Quoted(header().name()), roster.step());
  }
  return absl::OkStatus();
}

absl::Status Round::CommitBetweenSteps(const std::string& worker, const v1::Push& push,
                                       StagedValues& values) {
  stored::LogEntry entry;
  *entry.mutable_stepped() = coordinator_.PlanBetweenSteps(worker, push);
  const Roster& roster = coordinator_.roster();
  RETURN_IF_ERROR(CheckRoomForMembers(roster, entry.stepped()));
  const auto of_the_model = [](const v1::Attachment& each) { return each.worker().empty(); };
  const bool changes_model = !values.empty() || !push.amendments().empty() ||
                             std::ranges::any_of(push.attachments(), of_the_model);
  if (!changes_model || push.held().step() != roster.step() || !roster.WasFirstInStep(worker)) {
    RETURN_IF_ERROR(committer_.Commit(entry));
    coordinator_.Apply(entry);
    return absl::OkStatus();
  }
  const Contribution contribution{.values = ValuesOf(push, values), .weight = 1, .counts = false};
  const v1::Push* const only = &push;
  StepReport unused;
  return Commit({.stepped = entry.stepped(), .members = {MemberFor(worker, push, contribution)}},
                {&only, 1}, unused)
      .status();
}

absl::StatusOr<stored::LogEntry> Round::Commit(Committer::Step step,
                                               std::span<const v1::Push* const> pushes,
                                               StepReport& report) {
  stored::Stepped& stepped = step.stepped;
  step.unanimous = !HasLeases(coordinator_.roster().mode());
  RETURN_IF_ERROR(ChooseChanges(pushes, step.unanimous, stepped));
  RETURN_IF_ERROR(CheckChanges(stepped.attachments(), stepped.amendments()));
  bool has_values = false;
  bool keeps_staged = stepped.between_steps();
  for (const Committer::Member& member : step.members) {
    const StagedValues* const values = member.contribution.values;
    has_values |= values != nullptr;
    // The model's own reservation covers the one gradient that is left, but not values beside it.
    keeps_staged |= values != nullptr && values->sets() != nullptr;
  }
  if (has_values && !stepped.has_hyperparameters()) {
    // Nothing is stepped, but values are applied by the code that needs an optimizer.
    (*stepped.mutable_hyperparameters() = header().hyperparameters()).clear_schedule();
  }
  const bool compares_edits = step.unanimous && !stepped.outcome().vetoed();
  const auto accept = [&](double norm) {
    if (!keeps_staged) staged_.clear();
    return compares_edits ? CheckGradientEdits(pushes, *tensors(), norm) : absl::OkStatus();
  };
  ASSIGN_OR_RETURN(stored::LogEntry entry, committer_.CommitStep(std::move(step), accept, report));
  coordinator_.Apply(entry);
  return entry;
}

}  // namespace stepwell::server
