#include "server/commit/committer.h"

#include <algorithm>
#include <queue>
#include <utility>

#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "proto/tensors.h"
#include "server/commit/row_lookup.h"
#include "server/commit/step_fold.h"
#include "server/commit/version_plan.h"
#include "server/optim/clipping.h"
#include "server/partition/adoption.h"
#include "server/partition/placement.h"
#include "server/partition/table_spec.h"

namespace stepwell::server {
namespace {

// Hands out each shard's batches of rows.
class RowFeed {
 public:
  RowFeed(std::vector<RowBatch> batches, Context& context)
      : by_shard_(
            SplitByShard(std::move(batches), context.options.shards(), context.workspace.device)),
        next_(by_shard_.size()) {}

  absl::StatusOr<BufferRef> operator()(size_t shard) const {
    if (next_[shard] == by_shard_[shard].size()) return BufferRef();
    return by_shard_[shard][next_[shard]++].buffer();
  }

  std::vector<BufferRef> OfLead() const {
    std::vector<BufferRef> buffers;
    for (const RowBatch& batch : by_shard_.front()) buffers.push_back(batch.buffer());
    return buffers;
  }

 private:
  const std::vector<std::vector<RowBatch>> by_shard_;
  mutable std::vector<size_t> next_;
};

// Hands out the gradients that a round's members have sent to the lead for each follower's rows.
class ForwardFeed {
 public:
  // Records in each follower's request how many batches come from each member.
  ForwardFeed(std::span<const Committer::Member> members, std::span<peer::Request> requests)
      : by_shard_(requests.size() + 1) {
    for (int index = 0; index < std::ssize(members) && !requests.empty(); ++index) {
      const Contribution& push = members[index].contribution;
      if (push.values == nullptr || !push.counts) continue;
      StagedRows& rows = push.values->rows();
      for (size_t batch = 0; batch < rows.size(); ++batch) {
        const uint32_t shard = rows.batches()[batch].forward_to;
        if (shard == 0) continue;
        by_shard_[shard].emplace(&rows, batch);
        auto& member = *requests[shard - 1].mutable_prepare_step()->mutable_members(index);
        member.set_forwarded(member.forwarded() + 1);
      }
    }
  }

  absl::StatusOr<BufferRef> operator()(size_t shard) const {
    if (by_shard_[shard].empty()) return BufferRef();
    const auto [rows, batch] = by_shard_[shard].front();
    by_shard_[shard].pop();
    return rows->Take(batch);
  }

 private:
  mutable std::vector<std::queue<std::pair<StagedRows*, size_t>>> by_shard_;
};

// Hands out each shard's chunks of the tensors that were `selected` from an upload, and `placed`.
class UploadFeed {
 public:
  UploadFeed(StagedValues& values, std::span<const uint32_t> selected, const TensorList& placed,
             size_t shards)
      : values_(values), selected_(selected), placed_(placed), next_(shards) {}

  absl::StatusOr<BufferRef> operator()(size_t shard) const {
    auto& [position, chunk] = next_[shard];
    for (; position < placed_.size(); ++position, chunk = 0) {
      const Part part = PartOf(placed_[position], shard);
      if (chunk == ChunkCount(part.count)) continue;
      return values_.Take(selected_[position], part.offset / kChunkElements + chunk++);
    }
    return BufferRef();
  }

  // The tensor of the lead's latest chunk.
  const v1::Tensor& current() const { return placed_[next_.front().first]; }

 private:
  StagedValues& values_;
  const std::span<const uint32_t> selected_;
  const TensorList& placed_;
  mutable std::vector<std::pair<size_t, size_t>> next_;
};

absl::StatusOr<BufferRef> NoChunks(size_t /*shard*/) { return BufferRef(); }

peer::Request RequestFor(const Committer::Step& step) {
  peer::Request request;
  peer::Request::PrepareStep& prepare = *request.mutable_prepare_step();
  prepare.set_unanimous(step.unanimous);
  prepare.set_touched(step.touched != nullptr);
  stored::Stepped& shared = *prepare.mutable_stepped();
  shared.mutable_outcome()->set_step(step.stepped.outcome().step());
  *shared.mutable_hyperparameters() = step.stepped.hyperparameters();
  *shared.mutable_tables() = step.stepped.tables();
  *shared.mutable_amendments() = step.stepped.amendments();
  shared.set_between_steps(step.stepped.between_steps());
  for (const auto& [worker, session, sequence, contribution] : step.members) {
    peer::Request::PrepareStep::Member& member = *prepare.add_members();
    member.set_worker(worker);
    member.set_session(session);
    member.set_sequence(sequence);
    member.set_weight(contribution.weight);
    member.set_scale(contribution.scale);
    member.set_counts(contribution.counts);
    member.set_empty(contribution.values == nullptr);
    member.set_complete(contribution.complete);
  }
  return request;
}

absl::Status CheckSameTensors(const TensorList& tensors, std::span<const Committer::Member> members,
                              const Cluster::Responses& votes) {
  for (int index = 0; index < std::ssize(members) && !votes.by_follower.empty(); ++index) {
    const StagedValues* const values = members[index].contribution.values;
    if (values == nullptr) continue;
    const uint64_t digest = values->Digest(tensors);
    for (const peer::Response& vote : votes.by_follower) {
      if (index < vote.digests_size() && vote.digests(index) == digest) continue;
      return InvalidArgument("worker ", Quoted(members[index].worker), " sent different tensors ",
                             "to different shards, so the round was dropped; send each shard its ",
                             "part of each");
    }
  }
  return absl::OkStatus();
}

// The decision on a step, from what every participant has folded.
absl::StatusOr<stored::Decision> Tally(const TensorList& tensors, const stored::Stepped& stepped,
                                       FoldedStep& own, const Cluster::Responses& votes) {
  std::vector<std::span<const double>> by_shard = {own.dense.sums_of_squares};
  for (const peer::Response& vote : votes.by_follower) {
    by_shard.emplace_back(vote.sums_of_squares().data(), vote.sums_of_squares().size());
  }
  ASSIGN_OR_RETURN(std::vector<double> sums,
                   SumByTensor(tensors, own.dense.tensors, std::move(by_shard)));
  for (int index = 0; index < stepped.tables_size(); ++index) {
    ExactSum& sum = own.rows.sums_of_squares[stepped.tables(index)];
    for (const peer::Response& vote : votes.by_follower) {
      if (index < vote.row_sums_size() && sum.Add(vote.row_sums(index))) continue;
      return StateLost("a follower has other tables than the lead");
    }
    sums.push_back(sum.Rounded());
  }
  stored::Decision decision;
  decision.set_ticket(votes.ticket);
  decision.set_grad_norm(optim::GlobalNorm(sums));
  for (const float scale : optim::ClipScales(stepped.hyperparameters().clip(), sums))
    decision.add_clip_scales(scale);
  return decision;
}

}  // namespace

Committer::Committer(Cluster& cluster, std::unique_ptr<Replica> replica, uint64_t snapshot,
                     uint64_t recorded)
    : cluster_(cluster),
      context_(cluster.context()),
      replica_(std::move(replica)),
      followers_(cluster),
      snapshot_(snapshot),
      unsaved_(replica_->header().ticket() != recorded) {}

peer::CommitPoint Committer::point() const {
  const stored::ModelHeader& header = replica_->header();
  peer::CommitPoint point;
  point.set_model(header.id());
  point.set_name(header.name());
  point.set_generation(header.generation());
  point.set_snapshot(snapshot_);
  point.set_capture(capture_);
  point.set_timeline(header.timeline());
  *point.mutable_decision() = replica_->decision();
  point.set_slots(replica_->slots());
  return point;
}

bool Committer::diverged() const {
  return replica_->header().diverged() ||
         std::ranges::any_of(followers_.figures(), &peer::Response::diverged);
}

absl::Status Committer::Commit(const stored::LogEntry& entry) {
  RETURN_IF_ERROR(replica_->Prepare(entry));
  return Decide(0);
}

absl::Status Committer::Prepare(stored::LogEntry entry, uint64_t ticket,
                                std::vector<BufferRef> chunks, std::vector<RowBatch> rows) {
  entry.set_ticket(ticket);
  return replica_->Prepare(std::move(entry), std::move(chunks), Replica::Syncing::kAtOnce,
                           std::move(rows));
}

absl::StatusOr<Cluster::Responses> Committer::CollectVotes(
    std::vector<peer::Request> requests, RemoteReplicas::NextChunk next, uint32_t earlier,
    absl::FunctionRef<absl::Status(uint64_t ticket)> prepare_here) {
  if (requests.empty()) {
    RETURN_IF_ERROR(prepare_here(0));
    return Cluster::Responses();
  }
  ++votes_;
  unsaved_ = true;
  absl::Status own;
  absl::StatusOr<Cluster::Responses> votes =
      followers_.SendWithChunks(point(), std::move(requests), next, earlier, [&](uint64_t ticket) {
        if (ticket != 0) own = prepare_here(ticket);
      });
  if (votes.ok() && !own.ok()) votes = own;
  if (!votes.ok()) replica_->Abort();
  return votes;
}

absl::Status Committer::Decide(uint64_t ticket) {
  stored::Decision decision;
  decision.set_ticket(ticket);
  return Decide(decision).status();
}

absl::StatusOr<stored::LogEntry> Committer::Decide(const stored::Decision& decision,
                                                   StepReport* report) {
  const absl::Time start = absl::Now();
  if (decision.ticket() != 0) {
    const absl::Status logged = replica_->LogDecision(decision);
    if (!logged.ok()) replica_->Abort();
    RETURN_IF_ERROR(logged);
  }
  const absl::Time committed = absl::Now();
  if (report != nullptr) context_.Pass(Point::kCommitted);

  absl::StatusOr<stored::LogEntry> entry;
  const auto apply_here = [&](uint64_t /*ticket*/) { entry = replica_->Apply(decision); };
  if (decision.ticket() == 0) {
    apply_here(0);
  } else {
    peer::CommitPoint decided = point();
    *decided.mutable_decision() = decision;
    peer::Request request;
    request.mutable_catch_up();
    // A follower that misses this learns the same from the next request.
    followers_.SendToAll(decided, request, apply_here).IgnoreError();
  }
  if (report == nullptr) return entry;
  context_.Pass(Point::kApplied);
  report->commit += committed - start;
  report->apply += absl::Now() - committed;
  return entry;
}

absl::StatusOr<stored::LogEntry> Committer::CommitStep(
    Step step, absl::FunctionRef<absl::Status(double norm)> accept, StepReport& report) {
  const absl::Time start = absl::Now();
  const TensorListRef tensors = replica_->summary()->tensors;
  std::vector<Contribution> contributions;
  contributions.reserve(step.members.size());
  for (const Member& member : step.members) contributions.push_back(member.contribution);
  for (const uint32_t table : TablesOf(*tensors, contributions)) step.stepped.add_tables(table);
  std::vector<peer::Request> requests;
  if (cluster_.followers() > 0) requests.assign(cluster_.followers(), RequestFor(step));
  const ForwardFeed forwarded(step.members, requests);

  stored::LogEntry entry;
  stored::Stepped& stepped = *entry.mutable_stepped() = std::move(step.stepped);
  FoldedStep folded;
  const auto prepare_here = [&](uint64_t ticket) {
    ASSIGN_OR_RETURN(
        folded, FoldStep(*tensors, contributions, step.unanimous, context_.workspace, stepped));
    // On a lone server, logging the frame commits the step, so that waits until the decision is
    // made.
    if (ticket != 0)
      RETURN_IF_ERROR(Prepare(entry, ticket, std::move(folded.dense.chunks), folded.rows.batches));
    context_.Pass(Point::kPrepared);
    return absl::OkStatus();
  };
  ASSIGN_OR_RETURN(const Cluster::Responses votes,
                   CollectVotes(std::move(requests), forwarded, 0, prepare_here));
  context_.Pass(Point::kVoted);

  const auto decide = [&]() -> absl::StatusOr<stored::Decision> {
    RETURN_IF_ERROR(CheckSameTensors(*tensors, step.members, votes));
    ASSIGN_OR_RETURN(stored::Decision decision, Tally(*tensors, stepped, folded, votes));
    RETURN_IF_ERROR(DecideEvictions(votes, decision));
    RETURN_IF_ERROR(accept(decision.grad_norm()));
    return decision;
  };
  const absl::StatusOr<stored::Decision> decision = decide();
  if (!decision.ok()) replica_->Abort();
  RETURN_IF_ERROR(decision.status());
  if (step.touched != nullptr) {
    AddTouched(folded.rows, *step.touched);
    for (const peer::Response& vote : votes.by_follower) step.touched->MergeFrom(vote.touched());
  }
  const absl::Time decided = absl::Now();
  report.prepare += decided - start;
  if (votes.ticket == 0) {
    stepped.mutable_outcome()->set_grad_norm(decision->grad_norm());
    *stepped.mutable_clip_scales() = decision->clip_scales();
    RETURN_IF_ERROR(replica_->Prepare(std::move(entry), std::move(folded.dense.chunks),
                                      step.syncing, std::move(folded.rows.batches)));
    report.commit += absl::Now() - decided;
  }
  return Decide(*decision, &report);
}

absl::Status Committer::DecideEvictions(const Cluster::Responses& votes,
                                        stored::Decision& decision) {
  if (votes.ticket == 0) return absl::OkStatus();
  RowCounts elsewhere;
  for (const peer::Response& vote : votes.by_follower) {
    for (const auto& [table, rows] : vote.bounded_rows()) elsewhere[table] += rows;
  }
  const RowCounts excess = replica_->tables().Excess(elsewhere);
  if (excess.empty()) return absl::OkStatus();
  peer::Request request;
  request.mutable_count_oldest()->set_ticket(votes.ticket);
  *request.mutable_count_oldest()->mutable_rows() = excess;
  ASSIGN_OR_RETURN(const Cluster::Responses counts, followers_.SendToAll(point(), request));
  std::vector<const OldestRows*> oldest;
  oldest.reserve(counts.by_follower.size());
  for (const peer::Response& each : counts.by_follower) oldest.push_back(&each.oldest());
  ASSIGN_OR_RETURN(*decision.mutable_cutoffs(), replica_->tables().ChooseCutoffs(excess, oldest));
  return absl::OkStatus();
}

absl::StatusOr<TensorListRef> Committer::ReserveUpload(const TensorList& upload,
                                                       std::span<const uint32_t> selected,
                                                       const Groups& groups) {
  std::vector<v1::Tensor> specs;
  specs.reserve(selected.size());
  for (const uint32_t index : selected) specs.push_back(upload[index]);
  v1::Hyperparameters hyperparameters = replica_->header().hyperparameters();
  hyperparameters.mutable_groups()->MergeFrom(groups);
  RETURN_IF_ERROR(LayOutTables(specs, hyperparameters));
  Place(specs, *replica_->summary()->tensors, hyperparameters, context_.options.shards());
  ASSIGN_OR_RETURN(TensorListRef placed, TensorList::Create(std::move(specs)));
  RETURN_IF_ERROR(replica_->Reserve(*placed));
  return placed;
}

absl::Status Committer::CommitUpload(StagedValues& values, std::span<const uint32_t> selected,
                                     const Groups& groups) {
  ASSIGN_OR_RETURN(const TensorListRef placed, ReserveUpload(values.tensors(), selected, groups));
  stored::LogEntry entry;
  *entry.mutable_uploaded()->mutable_groups() = groups;
  // A reader may have scanned an earlier table with the same name at this step.
  entry.mutable_uploaded()->set_earliest_since(
      std::max(replica_->header().rounds().step(), replica_->header().after_drop()));
  *entry.mutable_uploaded()->mutable_tensors() = {placed->all().begin(), placed->all().end()};
  std::vector<peer::Request> requests(cluster_.followers());
  for (size_t index = 0; index < requests.size(); ++index) {
    stored::Uploaded& uploaded = *requests[index].mutable_prepare_upload()->mutable_uploaded();
    uploaded = entry.uploaded();
    for (v1::Tensor& tensor : *uploaded.mutable_tensors()) tensor.set_shard(index + 1);
  }
  std::vector<peer::Request> reservations = requests;
  for (peer::Request& request : reservations) request.mutable_prepare_upload()->set_reserve(true);
  RETURN_IF_ERROR(followers_.SendEach(point(), std::move(reservations)).status());

  const UploadFeed feed(values, selected, *placed, context_.options.shards());
  const auto prepare_here = [&](uint64_t ticket) -> absl::Status {
    std::vector<BufferRef> chunks(placed->first_chunk(placed->size()));
    DiskDevice& disk = context_.workspace.disk;
    ASSIGN_OR_RETURN(const auto room, disk.Reserve(replica_->log() ? 0 : ChunksOnDisk(*placed)));
    for (BufferRef& chunk : chunks) {
      ASSIGN_OR_RETURN(chunk, feed(0));
      // A new model's chunks are not logged, so those of tensors on disk can go there one at a
      // time.
      if (!replica_->log())
        chunk = ToDeviceOf(feed.current(), std::move(chunk), context_.workspace);
    }
    return Prepare(std::move(entry), ticket, std::move(chunks));
  };
  ASSIGN_OR_RETURN(const auto votes, CollectVotes(std::move(requests), feed, 1, prepare_here));
  return Decide(votes.ticket);
}

absl::StatusOr<stored::LogEntry> Committer::CommitVersion(uint64_t version,
                                                          std::span<StagedValues* const> parts,
                                                          std::span<const uint64_t> requests) {
  ASSIGN_OR_RETURN(VersionPlan plan,
                   VersionPlan::Create(version, parts, *replica_->summary()->tensors,
                                       context_.options.shards()));
  std::vector<peer::Request> reservations(cluster_.followers());
  std::vector<peer::Request> preparations(cluster_.followers());
  for (size_t index = 0; index < cluster_.followers(); ++index) {
    reservations[index].set_reserve_version(plan.bytes(index + 1));
    *preparations[index].mutable_prepare_version() = plan.entry(index + 1);
  }
  RETURN_IF_ERROR(followers_.SendEach(point(), std::move(reservations)).status());

  const auto prepare_here = [&](uint64_t ticket) -> absl::Status {
    for (StagedValues* const part : parts) part->ReleaseReservation();
    RETURN_IF_ERROR(replica_->ReserveForVersion(plan.bytes(0)));
    std::vector<BufferRef> chunks;
    while (true) {
      ASSIGN_OR_RETURN(BufferRef chunk, plan.Next(0));
      if (!chunk) break;
      chunks.push_back(std::move(chunk));
    }
    stored::LogEntry entry;
    (*entry.mutable_published() = plan.entry(0))
        .mutable_requests()
        ->Add(requests.begin(), requests.end());
    return Prepare(std::move(entry), ticket, std::move(chunks));
  };
  const auto next = [&](size_t shard) { return plan.Next(shard); };
  const auto votes = CollectVotes(std::move(preparations), next, 1, prepare_here);
  if (!votes.ok()) replica_->Abort();
  RETURN_IF_ERROR(votes.status());
  if (votes->ticket != 0) context_.Pass(Point::kVoted);
  stored::Decision decision;
  decision.set_ticket(votes->ticket);
  StepReport unused;
  return Decide(decision, &unused);
}

absl::Status Committer::CommitAmendments(const stored::Uploaded& amendments) {
  if (amendments.amended().empty()) return absl::OkStatus();
  const TensorListRef tensors = replica_->summary()->tensors;
  ASSIGN_OR_RETURN(const std::vector<uint64_t> own, replica_->SurveyAdoption(amendments));
  stored::LogEntry entry;
  *entry.mutable_uploaded() = amendments;
  peer::Request request;
  *request.mutable_prepare_upload()->mutable_uploaded() = amendments;
  // The lead prepares its own replica only after the votes, since CheckTies may still refuse them.
  ASSIGN_OR_RETURN(const auto votes,
                   CollectVotes(std::vector(cluster_.followers(), request), NoChunks, 0,
                                [](uint64_t /*ticket*/) { return absl::OkStatus(); }));
  RETURN_IF_ERROR(CheckTies(*tensors, amendments, own, votes.by_follower));
  RETURN_IF_ERROR(Prepare(std::move(entry), votes.ticket, {}));
  return Decide(votes.ticket);
}

absl::Status Committer::CommitRows(StagedRows& rows, bool logged) {
  for (size_t next = 0; next < rows.size();) {
    std::vector<RowBatch> batches;
    for (uint64_t bytes = 0; next < rows.size() && (logged || bytes < kMaxRowSliceBytes); ++next) {
      bytes += rows.batches()[next].footprint;
      if (!std::ranges::binary_search(replica_->summary()->tensors->tables(),
                                      rows.batches()[next].table)) {
        return InvalidArgument("the table was dropped while its rows were being sent");
      }
      ASSIGN_OR_RETURN(BufferRef buffer, rows.Take(next));
      ASSIGN_OR_RETURN(RowBatch batch, RowBatch::Parse(std::move(buffer)));
      batches.push_back(std::move(batch));
    }
    stored::RowsWritten write;
    write.set_unlogged(!logged);
    write.set_initial(replica_->log() == nullptr);
    RETURN_IF_ERROR(CommitWrite(std::move(write), std::move(batches)));
  }
  return absl::OkStatus();
}

absl::Status Committer::CommitTableChanges(const TableChanges& changes) {
  if (changes.empty()) return absl::OkStatus();
  stored::RowsWritten write;
  *write.mutable_changes() = changes;
  return CommitWrite(std::move(write), {});
}

absl::Status Committer::CommitWrite(stored::RowsWritten write, std::vector<RowBatch> batches) {
  write.set_step(replica_->header().rounds().step());
  const RowFeed feed(std::move(batches), context_);
  stored::LogEntry entry;
  peer::Request request;
  *entry.mutable_rows_written() = *request.mutable_prepare_rows() = std::move(write);
  const auto prepare_here = [&](uint64_t ticket) { return Prepare(entry, ticket, feed.OfLead()); };
  ASSIGN_OR_RETURN(const auto votes,
                   CollectVotes(std::vector(cluster_.followers(), request), feed, 0, prepare_here));
  stored::Decision decision;
  decision.set_ticket(votes.ticket);
  const absl::Status decided = DecideEvictions(votes, decision);
  if (!decided.ok()) replica_->Abort();
  return decided.ok() ? Decide(decision).status() : decided;
}

absl::StatusOr<Reading> Committer::Read(const Replica::Query& query, bool await_reader) {
  peer::Claim claim;
  ASSIGN_OR_RETURN(Reading reading, replica_->Read(query, claim));
  if (cluster_.followers() == 0) return reading;
  if (const peer::CommitPoint now = point(); !await_reader || !followers_.AreAt(now)) {
    peer::Request request;
    *request.mutable_pin()->mutable_claim() = claim;
    const absl::StatusOr<Cluster::Responses> pinned = followers_.SendToAll(now, request);
    if (absl::IsDataLoss(pinned.status()) || IsFeedBroken(pinned.status())) return pinned.status();
    // This read may be the answer to a push, and any code but Unavailable would tell the worker
    // that its push was refused.
    if (!pinned.ok()) return Restate(pinned.status(), Unavailable.code, pinned.status().message());
    claim.set_pin(pinned->ticket);
  }
  reading.header.set_claim(claim.SerializeAsString());
  return reading;
}

absl::StatusOr<Reading> Committer::LookUp(const v1::LookupRequest& request, const RowQuery& query) {
  const auto now = replica_->summary();
  ASSIGN_OR_RETURN(ResolvedQuery resolved,
                   query.Resolve(now->tensors, request, context_.workspace));
  const auto look_here = [&](std::span<const RowRequest> requests) -> RowsOr {
    ASSIGN_OR_RETURN(RowReaders::Found found, replica_->LookUp(requests, {.form = resolved.form}));
    return std::move(found.batches);
  };
  const auto ask_followers = [&](std::vector<peer::Request> requests,
                                 Cluster::Meanwhile meanwhile) {
    return followers_.SendEach(point(), std::move(requests), meanwhile);
  };
  ASSIGN_OR_RETURN(const auto found, LookUpRows(resolved, {look_here, ask_followers}, context_));
  return RowReading(std::move(resolved).Answer(found), now->version);
}

absl::StatusOr<Image> Committer::Capture(bool purge) {
  uint64_t record = snapshot_;
  if (unsaved_ || (purge && cluster_.followers() > 0)) {
    peer::Request request;
    request.mutable_capture()->set_purge(purge);
    cluster_.EndEpoch();
    ASSIGN_OR_RETURN(const Cluster::Responses captured, followers_.SendToAll(point(), request));
    record = captured.ticket;
  }
  captured_votes_ = votes_;
  ASSIGN_OR_RETURN(Image image, replica_->Capture(purge));
  capture_ = record;
  image.manifest.set_followers_record(record);
  image.manifest.mutable_model()->set_diverged(diverged());
  return image;
}

void Committer::NoteSnapshot(uint64_t record) {
  replica_->NoteSnapshot();
  snapshot_ = record;
  unsaved_ = votes_ != captured_votes_;
}

absl::Status Committer::CatchUp() {
  peer::Request request;
  request.mutable_catch_up();
  return followers_.SendToAll(point(), request).status();
}

}  // namespace stepwell::server
