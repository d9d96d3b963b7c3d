// The calls of Model that write records: snapshots, checkpoints, restore and delete.

#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/model/model.h"
#include "server/shard/limits.h"

namespace stepwell::server {
namespace {

constexpr absl::Duration kRetryAfterFailure = absl::Seconds(5);

// A journal this long brings the next snapshot forward, which bounds disk use and recovery time
// while adding an eighth to what is written. At twice this length, pushes wait for the snapshot.
uint64_t JournalTarget(uint64_t state_bytes) {
  return std::max(uint64_t{256} << 20, 8 * state_bytes);
}

void WarnOnFailure(const absl::Status& status, const std::string& model, const char* action) {
  if (status.ok()) return;
  spdlog::warn("could not {} model {}: {}", action, Quoted(model), std::string(status.message()));
}

}  // namespace

absl::Status Model::Snapshot() {
  const absl::MutexLock records_lock(&records_mu_);
  const absl::Time start = absl::Now();
  absl::ReleasableMutexLock lock(&mu_);
  if (!gone_.ok()) return absl::OkStatus();
  const Progress progress = CurrentProgress();
  if (const absl::MutexLock status_lock(&status_mu_); progress.changes == saved_.changes) {
    return absl::OkStatus();
  }
  Image image = driver_->state().Capture();
  context_.volume.journal().Cut(id_);
  lock.Release();

  const uint64_t position = image.manifest.model().journal_position();
  absl::Status status = store_.SaveSnapshot(std::move(image.manifest), *image.chunks);
  if (status.ok()) status = context_.volume.journal().Truncate(id_, position);
  context_.observer.OnSnapshot(status, absl::Now() - start);
  RETURN_IF_ERROR(status);
  const absl::MutexLock status_lock(&status_mu_);
  saved_ = progress;
  saved_at_ = start;
  return absl::OkStatus();
}

absl::Status Model::MakeJournalRoom() {
  if (!context_.journaling()) return absl::OkStatus();
  absl::ReleasableMutexLock lock(&status_mu_);
  const uint64_t journal_bytes = progress_.journaled_bytes - saved_.journaled_bytes;
  const Progress progress = progress_;
  lock.Release();

  if (journal_bytes >= 2 * JournalTarget(progress.state_bytes)) {
    // The background snapshot is probably under way, and will have done the job.
    { const absl::MutexLock wait_for_it(&records_mu_); }
    return SnapshotIsDue() ? Annotate(Snapshot(), "the journal is full") : absl::OkStatus();
  }
  // If this does not help, the push is refused.
  if (journal_bytes > 0 && !context_.CheckDiskRoom(progress.value_bytes, "").ok() &&
      context_.volume.FreeBytes() > progress.state_bytes + kDiskMargin / 2) {
    WarnOnFailure(Snapshot(), name_, "snapshot");
  }
  return absl::OkStatus();
}

bool Model::SnapshotIsDue() const {
  const absl::MutexLock lock(&status_mu_);
  if (progress_.changes == saved_.changes) return false;
  // Without a journal, a job's result should not have to wait for the timer.
  return absl::Now() >= saved_at_ + context_.options.snapshot_every ||
         progress_.journaled_bytes - saved_.journaled_bytes >=
             JournalTarget(progress_.state_bytes) ||
         (status_.finished() && !context_.journaling());
}

void Model::Maintain() {
  if (deleted() || absl::Now() < retry_at_) return;
  const absl::Status snapshot = SnapshotIsDue() ? Snapshot() : absl::OkStatus();
  WarnOnFailure(snapshot, name_, "snapshot");
  const absl::Status checkpoint = CheckpointIfDue();
  WarnOnFailure(checkpoint, name_, "checkpoint");
  if (!snapshot.ok() || !checkpoint.ok()) retry_at_ = absl::Now() + kRetryAfterFailure;
}

absl::Status Model::CheckpointIfDue() {
  const absl::Duration every = context_.options.checkpoint_every;
  const absl::Time now = absl::Now();
  if (every == absl::ZeroDuration() || now < next_checkpoint_) return absl::OkStatus();

  const absl::MutexLock records_lock(&records_mu_);
  ASSIGN_OR_RETURN(std::vector<v1::Checkpoint> kept, store_.ListCheckpoints());
  std::erase_if(kept, [](const v1::Checkpoint& checkpoint) { return !checkpoint.automatic(); });
  // Timed from what is stored, so that restarts do not put it off. An id is a time of creation.
  const int64_t last = kept.empty() ? static_cast<int64_t>(id_) : kept.back().created_unix_micros();
  if (const absl::Time due = absl::FromUnixMicros(last) + every; now < due) {
    next_checkpoint_ = std::min(due, now + every);
    return absl::OkStatus();
  }

  absl::ReleasableMutexLock lock(&mu_);
  const uint64_t step = gone_.ok() ? driver_->state().roster().step() : 0;
  if (step == 0 || driver_->state().header().diverged() ||
      (!kept.empty() && kept.back().step() == step)) {
    next_checkpoint_ = now + every;
    return absl::OkStatus();
  }
  Image image = driver_->state().Capture();
  lock.Release();

  const std::string name = absl::StrCat(
      absl::FormatTime("auto-%Y%m%d-%H%M%S", now, absl::UTCTimeZone()), "-step-", step);
  ASSIGN_OR_RETURN(kept.emplace_back(), SaveCheckpoint(std::move(image), name, /*automatic=*/true));
  for (size_t old = 0; old + context_.options.keep_checkpoints < kept.size(); ++old) {
    RETURN_IF_ERROR(store_.RemoveCheckpoint(kept[old].name()));
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::Checkpoint> Model::SaveCheckpoint(Image image, const std::string& name,
                                                     bool automatic) const {
  absl::ReleasableMutexLock lock(&status_mu_);
  const uint64_t state_bytes = progress_.state_bytes;
  lock.Release();
  RETURN_IF_ERROR(context_.CheckDiskRoom(state_bytes, "a checkpoint"));
  image.manifest.mutable_checkpoint()->set_name(name);
  image.manifest.mutable_checkpoint()->set_automatic(automatic);
  return store_.SaveCheckpoint(std::move(image.manifest), *image.chunks);
}

absl::StatusOr<v1::Checkpoint> Model::CreateCheckpoint(const std::string& name,
                                                       uint64_t request_id) {
  RETURN_IF_ERROR(CheckName("checkpoint", name));
  const absl::MutexLock records_lock(&records_mu_);
  const auto existing = store_.DescribeCheckpoint(name);
  if (existing.ok()) {
    if (request_id != 0 && existing->request_id() == request_id) return existing->checkpoint();
    return AlreadyExists("there is already a checkpoint ", Quoted(name), ", of step ",
                         existing->checkpoint().step(), "; delete it, or choose another name");
  }
  if (!absl::IsNotFound(existing.status())) return existing.status();

  absl::ReleasableMutexLock lock(&mu_);
  RETURN_IF_ERROR(CheckAlive());
  Image image = driver_->state().Capture();
  lock.Release();
  image.manifest.set_request_id(request_id);
  return SaveCheckpoint(std::move(image), name, /*automatic=*/false);
}

absl::StatusOr<std::vector<v1::Checkpoint>> Model::ListCheckpoints() const {
  return store_.ListCheckpoints();
}

absl::Status Model::DeleteCheckpoint(const std::string& name) {
  const absl::MutexLock records_lock(&records_mu_);
  return store_.RemoveCheckpoint(name);
}

// Saves the state that is to be replaced, and returns the manifest of the snapshot that replaces
// it.
absl::StatusOr<stored::Manifest> Model::PlanRestore(const stored::Manifest& checkpoint,
                                                    uint64_t request_id) {
  ModelState& state = driver_->state();
  ASSIGN_OR_RETURN(const TensorListRef tensors, TensorList::Create(checkpoint.tensors()));
  RETURN_IF_ERROR(state.shard().ReserveAtLeast(Shard::Footprint(
      *tensors, ModelState::SlotsPerParameter(checkpoint.model().hyperparameters()))));

  ASSIGN_OR_RETURN(const uint64_t generation, context_.NewGeneration());
  const std::string saved_as = absl::StrCat("before-restore-", generation);
  RETURN_IF_ERROR(SaveCheckpoint(state.Capture(), saved_as, /*automatic=*/false).status());

  stored::Manifest manifest;
  *manifest.mutable_tensors() = checkpoint.tensors();
  stored::ModelHeader& header = *manifest.mutable_model() = checkpoint.model();
  Roster roster(header.rounds());
  roster.EndSessions();
  *header.mutable_rounds() = roster.Save();
  header.set_generation(generation);
  header.set_journal_position(state.header().journal_position());
  header.set_restore_request_id(request_id);
  header.mutable_restore_response()->set_generation(generation);
  header.mutable_restore_response()->set_step(roster.step());
  header.mutable_restore_response()->set_saved_as(saved_as);
  return manifest;
}

absl::StatusOr<v1::RestoreResponse> Model::Restore(const std::string& name, uint64_t request_id) {
  const absl::MutexLock records_lock(&records_mu_);
  const absl::MutexLock lock(&mu_);
  RETURN_IF_ERROR(CheckAlive());
  if (const stored::ModelHeader& header = driver_->state().header();
      request_id != 0 && header.restore_request_id() == request_id) {
    return header.restore_response();
  }
  ASSIGN_OR_RETURN(const storage::LoadedRecord checkpoint,
                   store_.LoadCheckpoint(name, context_.workspace.device));
  const absl::StatusOr<stored::Manifest> manifest = PlanRestore(checkpoint.manifest, request_id);
  // The commit. The checkpoint goes from disk to disk, so the model is never in memory twice.
  if (absl::Status status =
          manifest.ok() ? store_.SaveSnapshot(*manifest, *checkpoint.chunks) : manifest.status();
      !status.ok()) {
    driver_->state().shard().ReleaseSurplus();
    return status;
  }

  context_.volume.journal().Cut(id_);
  WarnOnFailure(context_.volume.journal().Truncate(id_, manifest->model().journal_position()),
                name_, "empty the journal of");
  MemoryBudget::Reservation memory = driver_->state().shard().TakeReservation();
  driver_.reset();
  changed_.SignalAll();
  auto state = ModelState::Recover(context_, id_, std::move(memory));
  if (!state.ok()) {
    gone_ = Annotate(state.status(), "the model was restored, but needs a restart of the server");
    return gone_;
  }
  driver_ = std::make_unique<Driver>(context_, *std::move(state));
  ResetSaved();
  spdlog::info("restored model {} to checkpoint {}", Quoted(name_), Quoted(name));
  return manifest->model().restore_response();
}

absl::Status Model::Delete() {
  const absl::MutexLock records_lock(&records_mu_);
  {
    const absl::MutexLock lock(&mu_);
    if (deleted()) return gone_;
    RETURN_IF_ERROR(store_.RemoveSnapshot());
    gone_ = NotFound("the model was deleted");
    driver_.reset();
    context_.SetSnapshotBytes(id_, 0);
    context_.observer.OnModelDeleted(name_);
    deleted_ = true;
    changed_.SignalAll();
  }
  spdlog::info("deleted model {}", Quoted(name_));
  WarnOnFailure(store_.RemoveRemains(), name_, "free the disk space of");
  return absl::OkStatus();
}

}  // namespace stepwell::server
