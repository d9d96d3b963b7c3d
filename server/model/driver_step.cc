// How a round that has closed becomes a step.

#include <spdlog/spdlog.h>

#include <algorithm>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/model/attachments.h"
#include "server/model/driver.h"
#include "server/model/gradient_edits.h"
#include "server/model/hyperparameters.h"
#include "server/optim/clipping.h"
#include "server/rounds/mode.h"
#include "server/shard/fold.h"
#include "server/shard/fold_rows.h"
#include "server/shard/placement.h"

namespace stepwell::server {
namespace {

// Outside Sync, how many steps a worker may miss and still be told which rows they changed.
constexpr size_t kStepsOfTouchedRows = 256;

// Null for a push that has nothing on any shard, which followers do not keep.
StagedValues* ValuesOf(const v1::Push& push, StagedValues& values) {
  return push.skip() && values.empty() ? nullptr : &values;
}

}  // namespace

bool Driver::StepIfReady(std::string_view last_worker) {
  std::optional<stored::Stepped> stepped = state_->coordinator().PlanStep();
  if (!stepped) return false;
  ResolveSchedule(*stepped);
  const absl::Status status = Step(*std::move(stepped), last_worker);
  dropping_ = !status.ok();
  if (dropping_) {
    if (status != last_abort_) {  // Workers try again several times a second.
      spdlog::warn("model {} could not take a step: {}", Quoted(state_->header().name()),
                   std::string(status.message()));
    }
    state_->coordinator().AbortRound();
    last_abort_ = status;
    context_.observer.OnRoundDropped(state_->header().name());
  }
  staged_.clear();
  return true;
}

absl::Status Driver::Step(stored::Stepped stepped, std::string_view last_worker) {
  const absl::Time start = absl::Now();
  RETURN_IF_ERROR(CheckRoomForMembers(state_->roster(), stepped));
  std::vector<Member> members;
  std::vector<Contribution> contributions;
  std::vector<uint64_t> staleness;
  bool wants_touched = false;
  for (const auto& [worker, pending] : state_->coordinator().round()) {
    const v1::Push& push = pending.push;
    const bool counts = !push.skip() && !stepped.outcome().vetoed();
    contributions.push_back({ValuesOf(push, *staged_.at(worker)), pending.weight(), pending.scale,
                             counts, push.complete()});
    members.push_back({&worker, &push, contributions.back()});
    if (counts) staleness.push_back(pending.staleness);
    wants_touched |= push.encoding().touched();
  }

  ASSIGN_OR_RETURN(FoldedRows rows, FoldRows(state_->tensors(), contributions, context_.workspace));
  v1::Update::Touched touched;
  if (wants_touched) touched = TouchedRows::Of(rows.batches);
  stored::JournalEntry entry;
  *entry.mutable_stepped() = std::move(stepped);
  ASSIGN_OR_RETURN(std::vector<BufferRef> chunks, FoldMembers(members, rows, entry));
  // The model's own reservation covers the one gradient that is left, but not values beside it.
  if (entry.stepped().set().empty()) staged_.clear();
  StepReport report{.compute = round_since_ - idle_since_,
                    .wait = start - round_since_,
                    .prepare = absl::Now() - start,
                    .last_worker = last_worker,
                    .last_worker_delay = push_gap_,
                    .staleness = staleness,
                    .outcome = &entry.stepped().outcome()};

  RETURN_IF_ERROR(state_->Commit(entry, std::move(chunks), &report));
  if (wants_touched) {
    const size_t earlier_steps = HasLeases(state_->roster().mode()) ? kStepsOfTouchedRows : 0;
    touched_rows_.Add(state_->roster().step(), std::move(touched), earlier_steps);
  }
  idle_since_ = start + report.prepare + report.commit + report.apply;
  // Options that applied to no parameter would only mislead whoever is shown them.
  v1::Hyperparameters& used = *entry.mutable_stepped()->mutable_hyperparameters();
  if (GroupsCoverAll(used, state_->tensors())) used.clear_optimizer();
  report.hyperparameters = &used;
  context_.observer.OnStep(state_->header().name(), report);
  return absl::OkStatus();
}

absl::Status Driver::CommitBetweenSteps(const std::string& worker, const v1::Push& push,
                                        StagedValues& values) {
  stored::JournalEntry entry;
  *entry.mutable_stepped() = state_->coordinator().PlanBetweenSteps(worker, push);
  const Roster& roster = state_->roster();
  RETURN_IF_ERROR(CheckRoomForMembers(roster, entry.stepped()));
  const auto of_the_model = [](const v1::Attachment& each) { return each.worker().empty(); };
  const bool changes_model = !values.empty() || !push.amendments().empty() ||
                             std::ranges::any_of(push.attachments(), of_the_model);
  if (!changes_model || push.held().step() != roster.step() || !roster.WasFirstInStep(worker)) {
    return state_->Commit(entry);
  }
  const Contribution contribution{.values = ValuesOf(push, values), .weight = 1, .counts = false};
  FoldedRows no_rows;
  ASSIGN_OR_RETURN(std::vector<BufferRef> chunks,
                   FoldMembers({{&worker, &push, contribution}}, no_rows, entry));
  return state_->Commit(entry, std::move(chunks));
}

absl::StatusOr<std::vector<BufferRef>> Driver::FoldMembers(const std::vector<Member>& members,
                                                           FoldedRows& rows,
                                                           stored::JournalEntry& entry) {
  const TensorList& tensors = state_->tensors();
  const bool sync = !HasLeases(state_->roster().mode());
  stored::Stepped& stepped = *entry.mutable_stepped();
  std::vector<const v1::Push*> pushes;
  std::vector<Contribution> contributions;
  for (const Member& member : members) {
    pushes.push_back(member.push);
    contributions.push_back(member.contribution);
  }
  RETURN_IF_ERROR(ChooseChanges(pushes, /*unanimous=*/sync, stepped));
  RETURN_IF_ERROR(CheckChanges(stepped.attachments(), stepped.amendments()));
  if (!stepped.has_hyperparameters() && std::ranges::any_of(contributions, &Contribution::values)) {
    // Nothing is stepped, but values are applied by the code that needs an optimizer.
    (*stepped.mutable_hyperparameters() = state_->header().hyperparameters()).clear_schedule();
  }
  stepped.set_keeps_ftrl_values(true);
  stepped.mutable_tables()->Add(rows.tables.begin(), rows.tables.end());
  const std::vector<std::vector<RowBatch>> rows_by_shard =
      SplitByShard(std::move(rows.batches), context_.options.shards(), context_.workspace.device);

  // Every shard folds and journals its own part, all at once.
  absl::StatusOr<FoldedRound> folded;
  const auto prepare_here = [&] {
    folded = Fold(tensors, contributions, context_.workspace, /*unanimous=*/sync);
    if (!folded.ok()) return;
    for (const RowBatch& batch : rows_by_shard.front()) folded->chunks.push_back(batch.buffer());
    if (absl::Status status = state_->JournalFolded(folded->chunks); !status.ok()) folded = status;
    context_.Pass(Point::kPrepared);
  };
  Cluster::Reports votes;
  if (state_->remote().empty()) {
    prepare_here();
  } else {
    RETURN_IF_ERROR(state_->remote().Verdict());  // Or each retry would be journaled in vain.
    ASSIGN_OR_RETURN(votes, state_->remote().GiveWithRows(Proposal(stepped, members), rows_by_shard,
                                                          prepare_here));
    RETURN_IF_ERROR(CheckSameTensors(members, votes));
  }
  RETURN_IF_ERROR(folded.status());
  context_.Pass(Point::kVoted);

  std::vector<std::span<const double>> by_shard = {folded->sums_of_squares};
  for (const peer::Report& vote : votes.by_follower) {
    by_shard.emplace_back(vote.sums_of_squares().data(), vote.sums_of_squares().size());
  }
  ASSIGN_OR_RETURN(std::vector<double> sums_of_squares,
                   SumByTensor(tensors, folded->tensors, std::move(by_shard)));
  sums_of_squares.insert(sums_of_squares.end(), rows.sums_of_squares.begin(),
                         rows.sums_of_squares.end());
  const double norm = optim::GlobalNorm(sums_of_squares);
  if (sync && !stepped.outcome().vetoed()) {
    RETURN_IF_ERROR(CheckGradientEdits(pushes, tensors, norm));
  }

  const std::vector<float> scales =
      optim::ClipScales(stepped.hyperparameters().clip(), sums_of_squares);
  stepped.mutable_outcome()->set_grad_norm(norm);
  stepped.mutable_tensors()->Add(folded->tensors.begin(), folded->tensors.end());
  stepped.mutable_set()->Add(folded->set.begin(), folded->set.end());
  stepped.mutable_clip_scales()->Add(scales.begin(), scales.end());
  entry.set_ticket(votes.ticket);
  return std::move(folded->chunks);
}

peer::Order Driver::Proposal(const stored::Stepped& stepped,
                             const std::vector<Member>& members) const {
  peer::Order order;
  peer::Order::Step& step = *order.mutable_step();
  step.set_unanimous(!HasLeases(state_->roster().mode()));
  stored::Stepped& shared = *step.mutable_stepped();
  shared.mutable_outcome()->set_step(stepped.outcome().step());
  *shared.mutable_hyperparameters() = stepped.hyperparameters();
  *shared.mutable_tables() = stepped.tables();
  *shared.mutable_amendments() = stepped.amendments();
  shared.set_keeps_ftrl_values(stepped.keeps_ftrl_values());
  shared.set_between_steps(stepped.between_steps());
  for (const auto& [worker, push, contribution] : members) {
    peer::Order::Step::Member& member = *step.add_members();
    member.set_worker(*worker);
    member.set_session(state_->roster().seats().at(*worker).stored.session());
    member.set_sequence(push->sequence());
    member.set_weight(contribution.weight);
    member.set_scale(contribution.scale);
    member.set_counts(contribution.counts);
    member.set_empty(contribution.values == nullptr);
    member.set_complete(contribution.complete);
  }
  return order;
}

absl::Status Driver::CheckSameTensors(const std::vector<Member>& members,
                                      const Cluster::Reports& votes) const {
  for (int index = 0; index < std::ssize(members); ++index) {
    const StagedValues* const values = members[index].contribution.values;
    if (values == nullptr) continue;
    const uint64_t digest = values->Digest(state_->tensors());
    for (const peer::Report& vote : votes.by_follower) {
      if (index < vote.digests_size() && vote.digests(index) == digest) continue;
      return InvalidArgument("worker ", Quoted(*members[index].worker), " sent different tensors ",
                             "to different shards, so the round was dropped; send each shard its ",
                             "part of each");
    }
  }
  return absl::OkStatus();
}

}  // namespace stepwell::server
