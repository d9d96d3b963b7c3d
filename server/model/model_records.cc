// The calls of Model that write records: snapshots, checkpoints and delete.

#include <spdlog/spdlog.h>

#include <algorithm>
#include <iterator>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/model/model.h"
#include "server/model/retention.h"
#include "server/shard/limits.h"

namespace stepwell::server {
namespace {

constexpr absl::Duration kRetryAfterFailure = absl::Seconds(5);
constexpr size_t kCheckpointsSummarized = 5;

}  // namespace

// A journal this long brings the next snapshot forward, which bounds disk use and recovery time
// while adding an eighth to what is written, or for tables twice as much. At twice this length,
// pushes wait for the snapshot.
uint64_t Model::JournalTarget(const Progress& progress) {
  return std::max(uint64_t{256} << 20, 8 * progress.state_bytes + progress.row_bytes / 2);
}

void Model::WarnOnFailure(const absl::Status& status, const char* action) const {
  if (status.ok()) return;
  spdlog::warn("could not {} model {}: {}", action, Quoted(name_), std::string(status.message()));
}

absl::Status Model::Snapshot() {
  const absl::MutexLock records_lock(&records_mu_);
  const absl::Time start = absl::Now();
  absl::ReleasableMutexLock lock(&mu_);
  if (!driver_) return absl::OkStatus();
  const Progress progress = CurrentProgress();
  if (const absl::MutexLock status_lock(&status_mu_); progress.changes == saved_.changes) {
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const Image image, driver_->state().Capture());
  context_.volume.journal().Cut(id_);
  lock.Release();

  absl::Status status = image.manifest.model().diverged() ? KeepFiniteState() : absl::OkStatus();
  if (status.ok()) status = store_.SaveSnapshot(image);
  if (status.ok()) {
    {
      const absl::MutexLock relock(&mu_);
      driver_->state().NoteSnapshot(image.manifest.model());
    }
    Prune();
    status = context_.volume.journal().Truncate(id_, image.manifest.model().journal_position());
  }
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

  if (journal_bytes >= 2 * JournalTarget(progress)) {
    // The background snapshot is probably under way, and will have done the job.
    { const absl::MutexLock wait_for_it(&records_mu_); }
    return SnapshotIsDue() ? Annotate(Snapshot(), "the journal is full") : absl::OkStatus();
  }
  // If this does not help, the push is refused.
  if (journal_bytes > 0 && !context_.CheckDiskRoom(progress.value_bytes, "").ok() &&
      context_.volume.FreeBytes() > progress.state_bytes + progress.row_bytes + kDiskMargin / 2) {
    WarnOnFailure(Snapshot(), "snapshot");
  }
  return absl::OkStatus();
}

bool Model::SnapshotIsDue() const {
  const absl::MutexLock lock(&status_mu_);
  if (progress_.changes == saved_.changes || status_.unloaded()) return false;
  const uint64_t journal_bytes = progress_.journaled_bytes - saved_.journaled_bytes;
  // The timer is no reason to copy large tables of which the journal has changed little.
  const bool worthwhile =
      !context_.journaling() || journal_bytes + (uint64_t{64} << 20) >= progress_.row_bytes / 2;
  // Without a journal, a job's result should not have to wait for the timer.
  return (worthwhile && absl::Now() >= saved_at_ + context_.options.snapshot_every) ||
         journal_bytes >= JournalTarget(progress_) ||
         (status_.finished() && !context_.journaling()) || cluster_.wants_snapshots();
}

// Listing reads the disk, which Survey may not.
void Model::SummarizeCheckpoints() {
  const uint64_t edits = store_.checkpoint_edits();
  if (summarized_edits_ == edits) return;
  summarized_edits_ = edits;
  const absl::StatusOr<std::vector<v1::Checkpoint>> all = store_.ListCheckpoints();
  WarnOnFailure(all.status(), "list the checkpoints of");
  if (!all.ok()) return;
  CheckpointSummary summary{.count = all->size()};
  for (const v1::Checkpoint& checkpoint : *all) summary.bytes += checkpoint.bytes();
  std::copy_n(all->rbegin(), std::min(all->size(), kCheckpointsSummarized),
              std::back_inserter(summary.latest));
  const absl::MutexLock lock(&status_mu_);
  checkpoints_ = std::move(summary);
}

void Model::Maintain() {
  if (leased_) {
    const absl::MutexLock lock(&mu_);
    if (driver_) Tick();
  }
  if (!deleted() && !context_.options.manual) SummarizeCheckpoints();
  if (deleted() || !cluster_.health().ok()) return;
  if (cluster_.followers() > 0) SettleFollowers();
  if (context_.options.manual || absl::Now() < retry_at_) return;
  const absl::Status snapshot = SnapshotIsDue() ? Snapshot() : absl::OkStatus();
  WarnOnFailure(snapshot, "snapshot");
  const absl::Status checkpoint = CheckpointIfDue();
  WarnOnFailure(checkpoint, "checkpoint");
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
  const uint64_t step = driver_ ? driver_->state().roster().step() : 0;
  if (step == 0 || driver_->state().header().diverged() ||
      (!kept.empty() && kept.back().step() == step)) {
    next_checkpoint_ = now + every;
    return absl::OkStatus();
  }
  const std::string name = absl::StrCat(
      absl::FormatTime("auto-%Y%m%d-%H%M%S", now, absl::UTCTimeZone()), "-step-", step);
  ASSIGN_OR_RETURN(Image image, CaptureCheckpoint(name));
  lock.Release();

  image.manifest.mutable_checkpoint()->set_automatic(true);
  ASSIGN_OR_RETURN(kept.emplace_back(), store_.SaveCheckpoint(std::move(image)));
  const bool short_of_room =
      !context_.CheckDiskRoom(kept.back().bytes(), "").ok();  // For the next.
  for (const std::string& surplus :
       SurplusAutomatic(kept, context_.options.keep_checkpoints, short_of_room)) {
    RETURN_IF_ERROR(store_.RemoveCheckpoint(surplus));
  }
  Prune();
  return absl::OkStatus();
}

absl::Status Model::KeepFiniteState() {
  ASSIGN_OR_RETURN(storage::LoadedRecord snapshot, store_.LoadSnapshot());
  const stored::ModelHeader& header = snapshot.manifest.model();
  const std::string name = absl::StrCat("before-divergence-", header.generation());
  absl::ReleasableMutexLock lock(&mu_);
  // The model may have been restored since it diverged.
  if (header.diverged() || !driver_ || !driver_->state().header().diverged()) {
    return absl::OkStatus();
  }
  const uint64_t bytes = driver_->state().shard().record_bytes();
  lock.Release();
  if (store_.DescribeCheckpoint(name).ok()) return absl::OkStatus();
  RETURN_IF_ERROR(context_.CheckDiskRoom(bytes, "a checkpoint"));
  Image image{std::move(snapshot.manifest), std::move(snapshot.chunks)};
  image.manifest.mutable_checkpoint()->set_name(name);
  return store_.SaveCheckpoint(std::move(image)).status();
}

absl::StatusOr<Image> Model::CaptureCheckpoint(const std::string& name) {
  ModelState& state = driver_->state();
  RETURN_IF_ERROR(context_.CheckDiskRoom(state.shard().record_bytes(), "a checkpoint"));
  ASSIGN_OR_RETURN(Image image, state.Capture());
  image.manifest.mutable_checkpoint()->set_name(name);
  return image;
}

void Model::Prune() {
  PruneFollowers();
  WarnOnFailure(PruneBlobs(), "free the old attachments of");
}

absl::Status Model::PruneBlobs() {
  ASSIGN_OR_RETURN(const std::vector<std::string> keys, store_.blobs().List());
  absl::ReleasableMutexLock lock(&mu_);
  if (keys.empty() || !driver_) return absl::OkStatus();
  const stored::ModelHeader current = driver_->state().CurrentHeader();
  lock.Release();
  return store_.PruneBlobs(keys, current);
}

void Model::PruneFollowers() {
  if (cluster_.followers() == 0) return;
  absl::ReleasableMutexLock lock(&mu_);
  if (!driver_) return;
  peer::Order order;
  *order.mutable_anchor() = driver_->state().remote().anchor();
  const Coordinator& coordinator = driver_->state().coordinator();
  const Roster& roster = coordinator.roster();
  order.mutable_prune()->set_last_session(roster.last_session());
  for (const auto& [worker, seat] : roster.seats()) {
    if (!coordinator.IsLive(seat)) continue;
    stored::Seat& live = *order.mutable_prune()->add_seats();
    live.set_session(seat.stored.session());
    live.set_sequence(seat.stored.sequence());
  }
  lock.Release();
  WarnOnFailure(store_.PruneFollowers(std::move(order)), "free the followers' space of");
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
  RETURN_IF_ERROR(Wake());
  ASSIGN_OR_RETURN(Image image, CaptureCheckpoint(name));
  lock.Release();
  image.manifest.set_request_id(request_id);
  return store_.SaveCheckpoint(std::move(image));
}

absl::StatusOr<std::vector<v1::Checkpoint>> Model::ListCheckpoints() const {
  return store_.ListCheckpoints();
}

absl::Status Model::DeleteCheckpoint(const std::string& name, int64_t created) {
  const absl::MutexLock records_lock(&records_mu_);
  if (const auto found = store_.DescribeCheckpoint(name);
      created != 0 && found.ok() && found->checkpoint().created_unix_micros() != created) {
    return NotFound("checkpoint ", Quoted(name), " was deleted, and another now has its name");
  }
  RETURN_IF_ERROR(store_.RemoveCheckpoint(name));
  Prune();
  return absl::OkStatus();
}

absl::Status Model::Delete() {
  const absl::MutexLock records_lock(&records_mu_);
  {
    const absl::MutexLock lock(&mu_);
    if (deleted()) return gone_;
    RETURN_IF_ERROR(store_.RemoveSnapshot());
    gone_ = NotFound("the model was deleted");
    driver_.reset();
    presence_.Follow(0, Roster(stored::Rounds()));
    context_.SetSnapshotBytes(id_, 0);
    context_.observer.OnModelDeleted(name_);
    deleted_ = true;
    changed_.SignalAll();
  }
  spdlog::info("deleted model {}", Quoted(name_));
  WarnOnFailure(store_.RemoveRemains(), "free the disk space of");
  return absl::OkStatus();
}

}  // namespace stepwell::server
