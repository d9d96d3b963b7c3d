// How a round that has closed becomes a step.

#include <spdlog/spdlog.h>

#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/model/driver.h"
#include "server/model/hyperparameters.h"
#include "server/optim/clipping.h"
#include "server/shard/fold.h"
#include "server/shard/fold_rows.h"
#include "server/shard/placement.h"

namespace stepwell::server {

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
  std::vector<Contribution> contributions;
  std::vector<uint64_t> staleness;
  for (const auto& [worker, pending] : state_->coordinator().round()) {
    if (pending.push.skip()) continue;
    contributions.push_back({staged_.at(worker).get(), pending.weight(), pending.scale});
    staleness.push_back(pending.staleness);
  }

  ASSIGN_OR_RETURN(FoldedRows rows, FoldRows(state_->tensors(), contributions, context_.workspace));
  stepped.mutable_tables()->Add(rows.tables.begin(), rows.tables.end());
  const std::vector<std::vector<RowBatch>> rows_by_shard =
      SplitByShard(std::move(rows.batches), context_.options.shards(), context_.workspace.device);

  // Every shard folds and journals its own part, all at once.
  absl::StatusOr<FoldedRound> folded;
  const auto prepare_here = [&] {
    folded = Fold(state_->tensors(), contributions, context_.workspace);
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
    ASSIGN_OR_RETURN(votes,
                     state_->remote().GiveWithRows(Proposal(stepped), rows_by_shard, prepare_here));
    RETURN_IF_ERROR(CheckSameTensors(votes));
  }
  RETURN_IF_ERROR(folded.status());
  context_.Pass(Point::kVoted);
  staged_.clear();  // The model's own reservation covers the one gradient that is left.

  std::vector<std::span<const double>> by_shard = {folded->sums_of_squares};
  for (const peer::Report& vote : votes.by_follower) {
    by_shard.emplace_back(vote.sums_of_squares().data(), vote.sums_of_squares().size());
  }
  ASSIGN_OR_RETURN(std::vector<double> sums_of_squares,
                   SumByTensor(state_->tensors(), folded->tensors, std::move(by_shard)));
  sums_of_squares.insert(sums_of_squares.end(), rows.sums_of_squares.begin(),
                         rows.sums_of_squares.end());

  const std::vector<float> scales =
      optim::ClipScales(stepped.hyperparameters().clip(), sums_of_squares);
  stepped.mutable_outcome()->set_grad_norm(optim::GlobalNorm(sums_of_squares));
  stepped.mutable_tensors()->Add(folded->tensors.begin(), folded->tensors.end());
  stepped.mutable_clip_scales()->Add(scales.begin(), scales.end());
  stored::JournalEntry entry;
  entry.set_ticket(votes.ticket);
  *entry.mutable_stepped() = std::move(stepped);
  StepReport report{.compute = round_since_ - idle_since_,
                    .wait = start - round_since_,
                    .prepare = absl::Now() - start,
                    .last_worker = last_worker,
                    .last_worker_delay = push_gap_,
                    .staleness = staleness,
                    .outcome = &entry.stepped().outcome()};

  RETURN_IF_ERROR(state_->Commit(entry, std::move(folded->chunks), &report));
  idle_since_ = start + report.prepare + report.commit + report.apply;
  // Options that applied to no parameter would only mislead whoever is shown them.
  v1::Hyperparameters& used = *entry.mutable_stepped()->mutable_hyperparameters();
  if (GroupsCoverAll(used, state_->tensors())) used.clear_optimizer();
  report.hyperparameters = &used;
  context_.observer.OnStep(state_->header().name(), report);
  return absl::OkStatus();
}

peer::Order Driver::Proposal(const stored::Stepped& stepped) const {
  peer::Order order;
  peer::Order::Step& step = *order.mutable_step();
  step.mutable_stepped()->mutable_outcome()->set_step(stepped.outcome().step());
  *step.mutable_stepped()->mutable_hyperparameters() = stepped.hyperparameters();
  *step.mutable_stepped()->mutable_tables() = stepped.tables();
  for (const auto& [worker, pending] : state_->coordinator().round()) {
    if (pending.push.skip()) continue;
    peer::Order::Step::Member& member = *step.add_members();
    member.set_worker(worker);
    member.set_session(state_->roster().seats().at(worker).stored.session());
    member.set_sequence(pending.push.sequence());
    member.set_weight(pending.weight());
    member.set_scale(pending.scale);
  }
  return order;
}

absl::Status Driver::CheckSameTensors(const Cluster::Reports& votes) const {
  int member = 0;
  for (const auto& [worker, pending] : state_->coordinator().round()) {
    if (pending.push.skip()) continue;
    const uint64_t digest = staged_.at(worker)->Digest();
    for (const peer::Report& vote : votes.by_follower) {
      if (member < vote.digests_size() && vote.digests(member) == digest) continue;
      return InvalidArgument("worker ", Quoted(worker), " sent different tensors to different ",
                             "shards, so the round was dropped; send each shard its part of each");
    }
    ++member;
  }
  return absl::OkStatus();
}

}  // namespace stepwell::server
