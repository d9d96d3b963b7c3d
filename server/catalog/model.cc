#include "server/catalog/model.h"

#include <spdlog/spdlog.h>

#include <utility>

#include "absl/cleanup/cleanup.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "proto/error_detail.h"
#include "server/job/model_status.h"
#include "server/replica/warm_replicas.h"
#include "server/tables/shortages.h"

namespace stepwell::server {
namespace {

// How soon a follower that could not be brought to the commit point is tried again.
constexpr absl::Duration kCatchUpPause = absl::Milliseconds(250);

absl::Status WasDeleted() { return NotFound("the model was deleted"); }

// A frame is in memory all at once. A larger write of rows is committed by a snapshot.
uint64_t MostRowBytesInAFrame(const Context& context) {
  return std::max(uint64_t{8} << 20, context.workspace.budget.limit() / 64);
}

// Whether a load that failed would fail on a server with nothing else to do.
bool IsLasting(const absl::Status& failure, const MemoryBudget& budget) {
  if (!absl::IsResourceExhausted(failure)) return !absl::IsUnavailable(failure);
  return IsShortOfMemory(failure) &&
         (budget.reserved() == 0 || DetailOf(failure).missing_bytes() > budget.reserved());
}

}  // namespace

Model::Model(Cluster& cluster, std::shared_ptr<storage::ModelFolder> folder,
             stored::CatalogEntry entry, MakeRoom make_room, absl::Status damage)
    : cluster_(cluster),
      context_(cluster.context()),
      name_(entry.name()),
      import_request_id_(entry.import_request_id()),
      folder_(std::move(folder)),
      make_room_(std::move(make_room)),
      presence_(context_.options.clock),
      checkpoints_(cluster, folder_, name_),
      snapshotter_(cluster, folder_, std::move(entry), checkpoints_),
      damage_(std::move(damage)),
      inspection_(context_.scheduler, Scheduler::Lane::kRecovery, [this] { Inspect(); }),
      maintenance_(context_.scheduler, Scheduler::Lane::kSnapshots, [this] { Maintain(); }) {
  unloaded_.set_name(name_);
  unloaded_.set_generation(id());
  unloaded_.set_unloaded(true);
}

Model::~Model() {
  StopAlarms();
  SetJob(nullptr);  // The job's alarm uses members that would otherwise be destroyed first.
}

void Model::StopAlarms() {
  inspection_.Stop();
  maintenance_.Stop();
}

std::shared_ptr<Job> Model::loaded() const {
  const absl::MutexLock lock(&mu_);
  return job_;
}

void Model::SetJob(std::shared_ptr<Job> job) {
  const absl::MutexLock lock(&mu_);
  job_.swap(job);
}

absl::Status Model::Create(Recovered fresh) {
  const Turnstile::Turn turn(turnstile_);
  inspected_ = true;
  used_at_ = absl::GetCurrentTimeNanos();
  ASSIGN_OR_RETURN(const std::shared_ptr<Job> job, StartJob(std::move(fresh)));
  RETURN_IF_ERROR(snapshotter_.Snapshot(*job));
  SetJob(job);
  return absl::OkStatus();
}

void Model::Inspect() {
  if (inspected_) return;
  const Turnstile::Turn turn(turnstile_);
  if (inspected_) return;
  absl::Status status = checkpoints_.Load();
  checkpoints_unread_ = !status.ok();
  if (status.ok()) status = LookAtSnapshot();
  if (!damage_.ok()) status = damage_;
  if (!status.ok()) {
    Quarantine(status);
  } else if (!snapshot_is_all_ || context_.warm->Has(id())) {
    EnsureLoaded().IgnoreError();
  }
  inspected_ = true;
}

absl::Status Model::LookAtSnapshot() {
  const stored::CatalogEntry& entry = snapshotter_.entry();
  ASSIGN_OR_RETURN(const auto snapshot,
                   DescribeRecord(context_, *folder_, entry.snapshot().lead()));
  ShowUnloaded(snapshot);
  const stored::ModelHeader& header = snapshot.model();
  if (!damage_.ok() || entry.unlogged() || header.timeline() != entry.timeline() ||
      !snapshot.has_status()) {
    return absl::OkStatus();
  }
  const auto log = folder_->OpenLog(entry.timeline(), header.log_position());
  RETURN_IF_ERROR(AsLoss(log.status(), context_));
  if ((*log)->last_position() > header.log_position()) return absl::OkStatus();
  snapshot_is_all_ = true;
  const Roster roster(header.rounds());
  presence_.Follow(header.generation(), roster);
  context_.observer.OnLoaded(name_, header.generation(), roster.last_outcome());
  return CheckFits(nullptr, snapshot);
}

void Model::ShowUnloaded(const stored::Manifest& snapshot) {
  v1::ModelStatus status = snapshot.status();
  Coordinator coordinator(snapshot.model().rounds());
  coordinator.AdvanceTo(context_.options.clock(), {});
  DescribeRun(snapshot.model(), coordinator, status);
  status.set_diverged(snapshot.model().diverged());
  status.set_snapshot_step(status.step());
  snapshotter_.NoteLoaded(status.step());
  const absl::MutexLock lock(&mu_);
  unloaded_ = std::move(status);
}

absl::Status Model::CheckFits(Job* job, const stored::Manifest& record) {
  ASSIGN_OR_RETURN(const TensorListRef tensors, TensorList::Create(record.tensors()));
  const uint64_t needed = DensePartition::Footprint(*tensors, record.model().promised_slots());
  const uint64_t limit = context_.workspace.budget.limit();
  if (needed > limit)
    return NoMemoryForModel(needed, limit - context_.workspace.budget.reserved(), limit);
  if (job == nullptr) return absl::OkStatus();
  return job->InTurn([&](Committer& committer, const Coordinator& /*coordinator*/) {
    return committer.replica().ReserveAtLeast(needed);
  });
}

void Model::Quarantine(const absl::Status& problem) {
  const std::string message(problem.message());
  uint64_t generation = 0;
  {
    const absl::MutexLock lock(&mu_);
    if (unloaded_.problem() == message) return;
    unloaded_.set_problem(message);
    generation = unloaded_.generation();
  }
  spdlog::error("model {} is quarantined: {}", Quoted(name_), message);
  if (!absl::IsDataLoss(problem) && !absl::IsUnimplemented(problem)) return;
  damage_ = problem;
  snapshot_is_all_ = false;
  // Going back to the snapshot is the operator's choice, and a checkpoint gives them that.
  const std::string key = storage::ModelFolder::StateKey(snapshotter_.entry().snapshot().lead());
  if (!checkpoints_unread_ && folder_->records().Verify(key).ok()) {
    snapshotter_.KeepSnapshotBefore("damage", generation).IgnoreError();
  }
}

absl::StatusOr<std::shared_ptr<Job>> Model::job(bool repeating) {
  used_at_ = absl::GetCurrentTimeNanos();
  if (std::shared_ptr<Job> job = loaded(); job && job->suspension().ok()) return job;
  const Turnstile::Turn turn(turnstile_);
  absl::StatusOr<std::shared_ptr<Job>> job = EnsureLoaded();
  if (!repeating || !absl::IsResourceExhausted(job.status())) return job;
  return Restate(job.status(), Unavailable.code, job.status().message());
}

absl::StatusOr<std::shared_ptr<Job>> Model::EnsureLoaded() {
  if (std::shared_ptr<Job> job = loaded()) return job;
  return Load(MemoryBudget::Reservation(context_.workspace.budget));
}

absl::StatusOr<std::shared_ptr<Job>> Model::Load(MemoryBudget::Reservation memory) {
  if (deleted()) return WasDeleted();
  if (!damage_.ok()) {
    return StateLost("the model is quarantined: ", damage_.message(),
                     "; restore one of its checkpoints, or delete it");
  }
  // Loading prunes, which would delete the records of any checkpoints that have not been read.
  if (checkpoints_unread_) RETURN_IF_ERROR(checkpoints_.Load());
  checkpoints_unread_ = false;
  // While a commit is in doubt, the log may hold a change that followers and workers must not see
  // yet.
  if (!snapshot_is_all_ || cluster_.followers() > 0) RETURN_IF_ERROR(context_.volume.health());
  const auto attempt = [&]() -> absl::StatusOr<std::shared_ptr<Job>> {
    ASSIGN_OR_RETURN(
        Recovered recovered,
        Recover(cluster_, folder_, snapshotter_.entry(),
                std::exchange(memory, MemoryBudget::Reservation(context_.workspace.budget))));
    const bool rolls_back = snapshotter_.entry().unlogged();
    if (rolls_back) {
      stored::LogEntry entry;
      ASSIGN_OR_RETURN(const uint64_t generation, NewGeneration(context_.volume));
      entry.mutable_rolled_back()->set_generation(generation);
      RETURN_IF_ERROR(recovered.committer->Commit(entry));
      recovered.coordinator.Apply(entry);
    }
    spdlog::info("{} model {} at step {}", rolls_back ? "rolled back" : "recovered", Quoted(name_),
                 recovered.coordinator.roster().step());
    ASSIGN_OR_RETURN(const std::shared_ptr<Job> job, StartJob(std::move(recovered)));
    RETURN_IF_ERROR(snapshotter_.SetUnlogged(!context_.journaling()));
    return job;
  };
  absl::StatusOr<std::shared_ptr<Job>> job = attempt();
  while (absl::IsResourceExhausted(job.status()) && make_room_(job.status(), *this))
    job = attempt();
  followers_loaded_ = !job.ok();
  if (!job.ok()) {
    if (IsLasting(job.status(), context_.workspace.budget)) Quarantine(job.status());
    return damage_.ok() ? job.status() : Load(std::move(memory));
  }
  snapshot_is_all_ = false;
  SetJob(*job);
  // Another model may have run short of memory while this one was loading, and could not empty this
  // one's caches then.
  if (context_.workspace.rows.CachesAreClaimed()) (*job)->GiveUpCaches();
  snapshotter_.Prune(job->get());  // A crash may have left a record that wastes the disk.
  MaintainSoon();
  return job;
}

absl::StatusOr<std::shared_ptr<Job>> Model::StartJob(Recovered recovered) {
  snapshotter_.NoteLoaded(recovered.snapshot_step);
  auto job = std::make_shared<Job>(
      context_, folder_, std::move(recovered.committer), std::move(recovered.coordinator),
      presence_, [this](const Replica::Summary& now, bool finished, bool followers_behind) {
        maintenance_.RingWithin(followers_behind ? absl::ZeroDuration()
                                                 : snapshotter_.TimeToNext(now, finished));
      });
  RETURN_IF_ERROR(job->Start());
  return job;
}

MemoryBudget::Reservation Model::EndJob(Job& job) {
  const ModelOverview last = job.Survey();
  const Snapshotter::Lag lag = snapshotter_.lag(*job.summary());
  snapshot_is_all_ = !lag.changed && lag.logged_bytes == 0;
  {
    const absl::MutexLock lock(&mu_);
    job_.reset();
    unloaded_ = last.status;
    unloaded_.set_snapshot_step(lag.step);
    unloaded_.set_journal_bytes(lag.logged_bytes);
    unloaded_.clear_problem();
    idle_since_ = absl::Now() - last.idle;
  }
  return job.End();
}

absl::Status Model::MakeLogRoom(Job& job) {
  if (!snapshotter_.LogIsFull(*job.summary())) return absl::OkStatus();
  // The background snapshot is probably under way, and will have done the job.
  const Turnstile::Turn turn(turnstile_);
  if (loaded().get() != &job || !snapshotter_.LogIsFull(*job.summary())) return absl::OkStatus();
  return Annotate(snapshotter_.Snapshot(job), "the log is full");
}

absl::StatusOr<std::shared_ptr<Job>> Model::JobWithRoom(bool repeating) {
  ASSIGN_OR_RETURN(std::shared_ptr<Job> current, job(repeating));
  RETURN_IF_ERROR(MakeLogRoom(*current));
  return current;
}

absl::StatusOr<Reading> Model::Push(const v1::Session& session, v1::Push push,
                                    std::unique_ptr<StagedValues> values, Waiter& waiter) {
  ASSIGN_OR_RETURN(const std::shared_ptr<Job> current, job(/*repeating=*/true));
  const absl::Status room = MakeLogRoom(*current);
  absl::StatusOr<Reading> answer =
      current->Push(session, std::move(push), std::move(values), room, waiter);
  used_at_ = absl::GetCurrentTimeNanos();
  if (answer.ok() || DetailOf(answer.status()).reason() != v1::ErrorDetail::REASON_DIVERGED) {
    return answer;
  }
  const Turnstile::Turn turn(turnstile_);
  // If this fails, the next snapshot tries again before it replaces the finite one.
  if (loaded() == current) {
    snapshotter_.KeepSnapshotBefore("divergence", session.generation()).IgnoreError();
  }
  return answer;
}

absl::Status Model::WriteRows(const v1::Session* session, ReceiveValues receive) {
  ASSIGN_OR_RETURN(const std::shared_ptr<Job> job, JobWithRoom());
  ASSIGN_OR_RETURN(const auto values, job->BeginWrite(session));
  RETURN_IF_ERROR(receive(*values));
  StagedRows& rows = values->rows();
  if (rows.footprint() <= MostRowBytesInAFrame(context_)) return job->WriteRows(session, rows);

  const Turnstile::Turn turn(turnstile_);
  RETURN_IF_ERROR(context_.disk.CheckRoom(rows.bytes(), "the rows"));
  RETURN_IF_ERROR(job->SuspendFor(session, Unavailable("rows are being written")));
  absl::Cleanup resume = [&] { job->Resume(); };
  // A failed write is undone by loading the model again, so every earlier change must be on disk.
  if (!context_.journaling()) RETURN_IF_ERROR(snapshotter_.Snapshot(*job));
  absl::Status status = job->WriteUnloggedRows(rows);
  if (status.ok()) status = snapshotter_.Snapshot(*job);
  if (status.ok()) return status;

  std::move(resume).Cancel();
  MemoryBudget::Reservation memory = EndJob(*job);
  snapshot_is_all_ = false;
  snapshotter_.SetUnlogged(false).IgnoreError();
  Load(std::move(memory)).IgnoreError();
  return status;
}

absl::StatusOr<uint64_t> Model::Publish(const v1::PublishRequest& request, TensorListRef tensors,
                                        ReceiveValues receive, Waiter& waiter) {
  const auto find = [&]() -> absl::StatusOr<std::optional<uint64_t>> {
    ASSIGN_OR_RETURN(const std::shared_ptr<Job> current, job(/*repeating=*/true));
    ASSIGN_OR_RETURN(const std::optional<uint64_t> earlier, current->FindVersion(request));
    // A retry commits nothing, which would have shown that this is still the primary.
    if (earlier) RETURN_IF_ERROR(context_.Confirm());
    return earlier;
  };
  const auto commit = [&](std::span<const VersionPart> parts) -> absl::StatusOr<uint64_t> {
    ASSIGN_OR_RETURN(const std::shared_ptr<Job> current, JobWithRoom());
    return current->Publish(parts);
  };
  ASSIGN_OR_RETURN(const std::optional<uint64_t> earlier, find());
  if (earlier) return *earlier;
  StagedValues values(std::move(tensors), StagedValues::Purpose::kPublish, context_.workspace);
  RETURN_IF_ERROR(receive(values));
  return gathering_.Join({&request, &values}, waiter, find, commit);
}

ModelOverview Model::Survey() {
  ModelOverview overview;
  if (const std::shared_ptr<Job> job = loaded()) {
    overview = job->Survey();
    const Snapshotter::Lag lag = snapshotter_.lag(*job->summary());
    overview.status.set_snapshot_step(lag.step);
    overview.status.set_journal_bytes(lag.logged_bytes);
    overview.snapshot_age = absl::Now() - lag.taken_at;
  } else {
    const absl::MutexLock lock(&mu_);
    v1::ModelStatus& status = overview.status = unloaded_;
    status.set_unloaded(true);
    status.clear_memory_bytes();
    for (v1::TableStatus& table : *status.mutable_tables()) table.clear_memory_bytes();
    overview.snapshot_age = overview.idle = absl::Now() - idle_since_;
    status.set_idle_seconds(absl::ToDoubleSeconds(overview.idle));
  }
  if (std::string awaited = gathering_.DescribeAwaited(); !awaited.empty()) {
    overview.status.set_waiting_for(std::move(awaited));
  }
  overview.checkpoints = checkpoints_.Summarize();
  return overview;
}

absl::Status Model::Snapshot() {
  const Turnstile::Turn turn(turnstile_);
  const std::shared_ptr<Job> job = loaded();
  return job ? snapshotter_.Snapshot(*job) : absl::OkStatus();
}

absl::StatusOr<v1::Checkpoint> Model::CreateCheckpoint(const std::string& name,
                                                       uint64_t request_id) {
  RETURN_IF_ERROR(CheckName("checkpoint", name));
  const Turnstile::Turn turn(turnstile_);
  if (deleted()) return WasDeleted();
  if (const auto existing = checkpoints_.Find(name); existing.ok()) {
    if (request_id != 0 && existing->request_id() == request_id) return existing->checkpoint();
    return AlreadyExists("there is already a checkpoint ", Quoted(name), ", of step ",
                         existing->checkpoint().step(), "; delete it, or choose another name");
  }
  std::shared_ptr<Job> job;
  if (!snapshot_is_all_) {
    ASSIGN_OR_RETURN(job, EnsureLoaded());
  }
  stored::CheckpointEntry checkpoint;
  checkpoint.mutable_checkpoint()->set_name(name);
  checkpoint.set_request_id(request_id);
  return snapshotter_.Checkpoint(job.get(), std::move(checkpoint));
}

absl::Status Model::DeleteCheckpoint(const std::string& name, int64_t created) {
  const Turnstile::Turn turn(turnstile_);
  if (deleted()) return WasDeleted();
  ASSIGN_OR_RETURN(const stored::CheckpointEntry found, checkpoints_.Find(name));
  if (created != 0 && found.checkpoint().created_unix_micros() != created) {
    return NotFound("checkpoint ", Quoted(name), " was deleted, and another now has its name");
  }
  // A damaged model is not pruned, in case it can be mended by hand.
  if (!damage_.ok()) return checkpoints_.Remove(name);
  return snapshotter_.RemoveCheckpoint(loaded().get(), name);
}

absl::StatusOr<v1::RestoreResponse> Model::Restore(const std::string& name, uint64_t request_id) {
  const Turnstile::Turn turn(turnstile_);
  used_at_ = absl::GetCurrentTimeNanos();
  const absl::StatusOr<std::shared_ptr<Job>> current = EnsureLoaded();
  // The last snapshot stands in for a state that is damaged, or that this server can never load.
  const bool never_fits =
      absl::IsResourceExhausted(current.status()) &&
      (snapshot_is_all_ || IsLasting(current.status(), context_.workspace.budget));
  if (!current.ok() && (deleted() || (damage_.ok() && !never_fits))) return current.status();
  Job* const job = current.ok() ? current->get() : nullptr;
  if (job != nullptr && request_id != 0) {
    std::optional<v1::RestoreResponse> earlier;
    RETURN_IF_ERROR(job->InTurn([&](Committer& committer, const Coordinator& /*coordinator*/) {
      const stored::ModelHeader& header = committer.replica().header();
      if (header.restore_request_id() == request_id) earlier = header.restore_response();
      return absl::OkStatus();
    }));
    if (earlier) return *earlier;
  }
  ASSIGN_OR_RETURN(const stored::CheckpointEntry checkpoint, checkpoints_.Find(name));
  ASSIGN_OR_RETURN(stored::Manifest manifest, checkpoints_.Verify(checkpoint));
  RETURN_IF_ERROR(CheckFits(job, manifest));

  // Calls that come from here on wait for the turn, and then find the new generation.
  if (job != nullptr) job->Suspend(Unavailable("the model is being restored"));
  auto response = snapshotter_.Restore(job, checkpoint, manifest, request_id);
  if (!response.ok()) {
    if (job == nullptr) return response;
    job->InTurn([](Committer& committer, const Coordinator& /*coordinator*/) {
         committer.replica().Abort();
         return absl::OkStatus();
       })
        .IgnoreError();
    job->Resume();
    return response;
  }
  MemoryBudget::Reservation memory =
      job != nullptr ? EndJob(*job) : MemoryBudget::Reservation(context_.workspace.budget);
  spdlog::info("restored model {} to checkpoint {}", Quoted(name_), Quoted(name));
  damage_ = absl::OkStatus();
  snapshot_is_all_ = false;
  manifest.mutable_model()->set_generation(response->generation());
  ShowUnloaded(manifest);
  const Roster roster(manifest.model().rounds());
  context_.observer.OnLoaded(name_, response->generation(), roster.last_outcome());
  // If its tables are larger than they were, it may have to stay on disk for now.
  if (!Load(std::move(memory)).ok()) snapshotter_.Prune(nullptr);
  return response;
}

absl::StatusOr<v1::PurgeResponse> Model::Purge(bool delete_checkpoints) {
  const Turnstile::Turn turn(turnstile_);
  ASSIGN_OR_RETURN(const std::shared_ptr<Job> job, EnsureLoaded());
  v1::PurgeResponse response;
  for (const stored::CheckpointEntry& each : checkpoints_.List()) {
    const std::string& name = each.checkpoint().name();
    if (delete_checkpoints) RETURN_IF_ERROR(checkpoints_.Remove(name));
    if (!delete_checkpoints) response.add_checkpoints(name);
  }
  RETURN_IF_ERROR(snapshotter_.Purge(*job));
  spdlog::info("purged model {}", Quoted(name_));
  return response;
}

absl::StatusOr<HeldModel> Model::Hold() {
  Inspect();
  const Turnstile::Turn turn(turnstile_);
  if (deleted()) return WasDeleted();
  if (!snapshot_is_all_) {
    ASSIGN_OR_RETURN(const std::shared_ptr<Job> job, EnsureLoaded());
    RETURN_IF_ERROR(snapshotter_.Snapshot(*job));
  }
  RETURN_IF_ERROR(context_.volume.health());
  return HoldModel(cluster_, folder_, snapshotter_.entry(), checkpoints_.List());
}

absl::Status Model::Delete() {
  {
    const Turnstile::Turn turn(turnstile_);
    if (deleted()) return WasDeleted();
    RETURN_IF_ERROR(folder_->Unlist());
    deleted_ = true;
    if (const std::shared_ptr<Job> job = loaded()) {
      job->Suspend(WasDeleted());
      EndJob(*job);
    }
    checkpoints_.CloseTables();
    presence_.Follow(UINT64_MAX, Roster(stored::Rounds()));
    context_.observer.OnModelDeleted(name_);
    spdlog::info("deleted model {}", Quoted(name_));
    if (const absl::Status freed = folder_->RemoveAll(); !freed.ok()) {
      spdlog::warn("could not free the disk space of model {}: {}", Quoted(name_),
                   std::string(freed.message()));
    }
  }
  gathering_.Dismiss(WasDeleted());
  StopAlarms();
  return absl::OkStatus();
}

void Model::Maintain() {
  const Turnstile::Turn turn(turnstile_);
  // The catalog has this called again once the followers are back.
  if (deleted() || !cluster_.health().ok() || !context_.volume.health().ok()) return;
  if (const std::shared_ptr<Job> job = loaded()) CatchUpFollowers(*job);
  const std::shared_ptr<Job> job = loaded();
  if (!job) return UnloadFollowers();
  if (context_.options.manual) return job->Tick();
  const bool finished = job->Survey().status.finished();
  snapshotter_.Maintain(*job, finished);
  maintenance_.RingWithin(snapshotter_.TimeToNext(*job->summary(), finished));
}

// A follower that has restarted loads nothing until it is sent the commit point. The next step
// would send that too, but doing it now finds a loss at once, and spares that step the wait.
void Model::CatchUpFollowers(Job& job) {
  if (cluster_.followers() == 0) return;
  bool lost_steps = false;
  const absl::Status status =
      job.InTurn([&](Committer& committer, const Coordinator& /*coordinator*/) {
        const RemoteReplicas& followers = committer.followers();
        const absl::Status known = followers.loss();
        const bool behind = !followers.AreAt(committer.point()) && !followers.lost_steps();
        absl::Status caught_up = behind ? committer.CatchUp() : absl::OkStatus();
        if (!followers.loss().ok() && followers.loss() != known) {
          spdlog::warn("could not recover model {}: {}", Quoted(name_),
                       std::string(followers.loss().message()));
        }
        lost_steps = followers.lost_steps();
        return caught_up;
      });
  if (!status.ok()) maintenance_.RingWithin(kCatchUpPause);
  if (!lost_steps) return;
  spdlog::warn("model {} goes back to its snapshot, as a follower lost later steps", Quoted(name_));
  job.Suspend(Unavailable("the model is being rolled back"));
  MemoryBudget::Reservation memory = EndJob(job);
  snapshot_is_all_ = false;
  if (snapshotter_.SetUnlogged(true).ok()) Load(std::move(memory)).IgnoreError();
}

void Model::WakeWaiters() {
  presence_.AnswerAll();
  gathering_.WakeWaiters();
  if (const std::shared_ptr<Job> job = loaded()) job->WakeWaiters();
}

absl::Status Model::Stop() {
  StopAlarms();
  const Turnstile::Turn turn(turnstile_);
  const std::shared_ptr<Job> job = loaded();
  if (!job) return absl::OkStatus();
  job->Suspend(Unavailable("the server is stopping"));
  RETURN_IF_ERROR(snapshotter_.Snapshot(*job));
  snapshotter_.TrimLogs(*job);
  return snapshotter_.SetUnlogged(false);
}

std::optional<absl::Time> Model::IdleSince() {
  const std::shared_ptr<Job> job = loaded();
  const absl::Time used_at = absl::FromUnixNanos(used_at_);
  const bool idle = job && (absl::Now() >= used_at + context_.options.idle_after ||
                            job->Survey().status.finished());
  return idle ? std::optional(used_at) : std::nullopt;
}

bool Model::UnloadIfIdle() {
  const Turnstile::Turn turn(turnstile_, std::try_to_lock);
  const std::shared_ptr<Job> job = loaded();
  if (!turn || !job || !IdleSince() || !context_.volume.health().ok() ||
      !job->SuspendIfIdle(Unavailable("the model is leaving memory"))) {
    return false;
  }
  // If the entry may now say that nothing is unlogged, the job must take no more changes.
  if (!context_.journaling() && (!snapshotter_.Snapshot(*job).ok() ||
                                 absl::IsResourceExhausted(snapshotter_.SetUnlogged(false)))) {
    job->Resume();
    return false;
  }
  snapshotter_.TrimLogs(*job);
  EndJob(*job);
  spdlog::info("model {} has left memory, to make room", Quoted(name_));
  followers_loaded_ = true;
  UnloadFollowers();
  return true;
}

void Model::UnloadFollowers() {
  if (!followers_loaded_) return;
  peer::Request request = RequestAbout(id(), name_);
  request.mutable_unload();
  followers_loaded_ = !cluster_.SendToAll(request).ok();
  if (followers_loaded_) maintenance_.RingWithin(kCatchUpPause);
}

uint64_t Model::FreeableBytes() const {
  const std::shared_ptr<Job> job = loaded();
  if (!job) return 0;
  const Snapshotter::Lag lag = snapshotter_.lag(*job->summary());
  return lag.changed ? lag.logged_bytes : 0;
}

bool Model::GiveUpCaches() {
  const std::shared_ptr<Job> job = loaded();
  return job && job->GiveUpCaches();
}

}  // namespace stepwell::server
