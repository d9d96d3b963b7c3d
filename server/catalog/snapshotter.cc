#include "server/catalog/snapshotter.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/catalog/retention.h"
#include "server/job/attachments.h"

namespace stepwell::server {
namespace {

constexpr absl::Duration kRetryAfterFailure = absl::Seconds(5);

// About ten seconds' worth of replay.
constexpr uint64_t kQuickReplayBytes = uint64_t{8} << 30;

// A log this long brings the next snapshot forward, which bounds disk use and recovery time.
// Snapshots then add an eighth to what is written, and less where a longer log is quick to replay
// and takes little of the disk. At twice this length, changes wait for the snapshot.
uint64_t LogTarget(const Replica::Summary& now, uint64_t disk_bytes) {
  const uint64_t affordable = std::min({24 * now.state_bytes, kQuickReplayBytes, disk_bytes / 16});
  // Rows in memory may all have changed, and all have to be loaded before any replay.
  const uint64_t for_rows = std::min({now.memory.tables / 2, kQuickReplayBytes, disk_bytes / 16});
  return std::max({uint64_t{256} << 20, 8 * now.state_bytes, affordable, for_rows});
}

std::string PrefixOf(const std::string& kind) { return absl::StrCat("before-", kind, "-"); }

}  // namespace

absl::StatusOr<uint64_t> NewGeneration(storage::Volume& volume) {
  uint64_t generation = 0;
  RETURN_IF_ERROR(volume.EditLabel([&](stored::VolumeLabel& label) {
    generation = std::max<uint64_t>(label.last_generation() + 1, absl::ToUnixMicros(absl::Now()));
    label.set_last_generation(generation);
  }));
  return generation;
}

Snapshotter::Snapshotter(Cluster& cluster, std::shared_ptr<storage::ModelFolder> folder,
                         stored::CatalogEntry entry, Checkpoints& checkpoints)
    : cluster_(cluster),
      context_(cluster.context()),
      folder_(std::move(folder)),
      checkpoints_(checkpoints),
      disk_bytes_(context_.volume.CapacityBytes()),
      entry_(std::move(entry)),
      // A model's id is the time of its creation.
      checkpointed_at_(absl::FromUnixMicros(static_cast<int64_t>(folder_->id()))) {}

void Snapshotter::WarnOnFailure(const absl::Status& status, const char* action) const {
  if (status.ok()) return;
  spdlog::warn("could not {} model {}: {}", action, Quoted(entry_.name()),
               std::string(status.message()));
}

void Snapshotter::NoteLoaded(uint64_t step) {
  const std::vector<stored::CheckpointEntry> all = checkpoints_.List();
  const absl::MutexLock lock(&mu_);
  saved_changes_ = saved_bytes_ = 0;
  saved_step_ = step;
  saved_at_ = absl::Now();
  for (const stored::CheckpointEntry& each : all) {
    if (!each.checkpoint().automatic()) continue;
    checkpointed_at_ = absl::FromUnixMicros(each.checkpoint().created_unix_micros());
    checkpointed_step_ = each.checkpoint().step();
  }
}

Snapshotter::Lag Snapshotter::lag(const Replica::Summary& now) const {
  const absl::MutexLock lock(&mu_);
  return {.step = saved_step_,
          .taken_at = saved_at_,
          .changed = now.changes > saved_changes_,
          .logged_bytes = now.logged_bytes - std::min(now.logged_bytes, saved_bytes_)};
}

bool Snapshotter::LogIsFull(const Replica::Summary& now) const {
  return context_.journaling() && lag(now).logged_bytes >= 2 * LogTarget(now, disk_bytes_);
}

absl::Duration Snapshotter::TimeToSnapshot(const Replica::Summary& now, bool finished) const {
  const Lag behind = lag(now);
  if (behind.logged_bytes >= LogTarget(now, disk_bytes_)) return absl::ZeroDuration();
  if (!behind.changed && behind.logged_bytes == 0) return absl::InfiniteDuration();
  // Without a log, a job's result should not have to wait for the timer.
  if (behind.changed && ((finished && !context_.journaling()) || cluster_.wants_snapshots())) {
    return absl::ZeroDuration();
  }
  return behind.taken_at + context_.options.snapshot_every - absl::Now();
}

absl::Duration Snapshotter::TimeToTrim(const Replica::Summary& now) const {
  const Lag behind = lag(now);
  const absl::MutexLock lock(&mu_);
  if (trimmed_ || behind.changed || !context_.journaling()) return absl::InfiniteDuration();
  return behind.taken_at + context_.options.snapshot_every - absl::Now();
}

absl::Duration Snapshotter::TimeToCheckpoint(const Replica::Summary& now) const {
  const absl::Duration every = context_.options.checkpoint_every;
  const uint64_t step = now.version.step();
  const absl::MutexLock lock(&mu_);
  if (every == absl::ZeroDuration() || step == 0 || step == checkpointed_step_ || now.diverged) {
    return absl::InfiniteDuration();
  }
  return checkpointed_at_ + every - absl::Now();
}

absl::Duration Snapshotter::TimeToNext(const Replica::Summary& now, bool finished) const {
  const absl::Duration next =
      std::min({TimeToSnapshot(now, finished), TimeToCheckpoint(now), TimeToTrim(now)});
  const absl::MutexLock lock(&mu_);
  return std::max(next, retry_at_ - absl::Now());
}

void Snapshotter::Maintain(Job& job, bool finished) {
  const std::shared_ptr<const Replica::Summary> now = job.summary();
  if (TimeToNext(*now, finished) > absl::ZeroDuration()) return;
  if (TimeToTrim(*now) <= absl::ZeroDuration()) TrimLogs(job);
  absl::Status status;
  if (TimeToCheckpoint(*now) <= absl::ZeroDuration()) {
    status = TakeAutomaticCheckpoint(job);
    WarnOnFailure(status, "checkpoint");
  }
  if (TimeToSnapshot(*job.summary(), finished) <= absl::ZeroDuration()) {
    const absl::Status snapshot = Snapshot(job);
    WarnOnFailure(snapshot, "snapshot");
    status.Update(snapshot);
  }
  const absl::MutexLock lock(&mu_);
  if (!status.ok()) retry_at_ = absl::Now() + kRetryAfterFailure;
}

absl::Status Snapshotter::WriteEntry(stored::CatalogEntry entry) {
  RETURN_IF_ERROR(folder_->WriteEntry(entry));
  entry_ = std::move(entry);
  return absl::OkStatus();
}

absl::Status Snapshotter::SetUnlogged(bool unlogged) {
  if (entry_.unlogged() == unlogged) return absl::OkStatus();
  stored::CatalogEntry entry = entry_;
  entry.set_unlogged(unlogged);
  return WriteEntry(std::move(entry));
}

absl::Status Snapshotter::Snapshot(Job& job, Occasion occasion) {
  const Lag behind = lag(*job.summary());
  const bool current = entry_.has_snapshot() && !behind.changed && behind.logged_bytes == 0;
  if (current && occasion != Occasion::kPurge) return absl::OkStatus();
  const absl::Time start = absl::Now();
  const bool creates = !entry_.has_snapshot();
  absl::Status status = Save(job, occasion);
  job.EndCapture();
  if (creates) return status;
  context_.observer.OnSnapshot(status, absl::Now() - start);
  // Otherwise each try would leave a record on the shards that succeeded.
  if (!status.ok()) Prune(&job);
  return status;
}

absl::Status Snapshotter::Purge(Job& job) {
  RETURN_IF_ERROR(Snapshot(job, Occasion::kPurge));
  // A log can wipe its current file only if a snapshot has all of it, so changes must stop.
  job.Suspend(Unavailable("the model is being purged"));
  const absl::Cleanup resume = [&] { job.Resume(); };
  RETURN_IF_ERROR(Snapshot(job));
  peer::Request::Prune options;
  options.set_purge(true);
  RETURN_IF_ERROR(PruneFollowers(&job, options));
  RETURN_IF_ERROR(PruneHere(&job));
  RETURN_IF_ERROR(job.log()->Purge());
  return folder_->Replicate(peer::TIDYING_PURGE);
}

absl::Status Snapshotter::Save(Job& job, Occasion occasion) {
  const bool for_checkpoint = occasion == Occasion::kCheckpoint;
  const absl::Time start = absl::Now();
  ASSIGN_OR_RETURN(const std::vector<uint64_t> records, folder_->ListStates());
  ASSIGN_OR_RETURN(Image image, job.Capture(occasion == Occasion::kPurge));
  context_.Pass(Point::kCaptured);
  const uint64_t changes = image.changes;
  const uint64_t logged_bytes = image.logged_bytes;
  const uint64_t step = image.manifest.model().rounds().step();
  const uint64_t position = image.manifest.model().log_position();
  if (image.manifest.model().diverged()) {
    RETURN_IF_ERROR(KeepSnapshotBefore("divergence", image.manifest.model().generation()));
  }
  // The next snapshot will not free a checkpoint's record, so it needs room beside this one.
  if (for_checkpoint) RETURN_IF_ERROR(context_.disk.CheckRoom(image.bytes, "a checkpoint"));
  const DiskBudget::Reservation room = context_.disk.ReserveForSnapshot(image.bytes);

  stored::CatalogEntry entry = entry_;
  stored::RecordNumbers& numbers = *entry.mutable_snapshot();
  numbers.set_lead(records.empty() ? 1 : records.back() + 1);
  numbers.set_followers(image.manifest.followers_record());
  peer::Request request = RequestAbout(folder_->id(), entry_.name());
  request.mutable_save()->set_capture(numbers.followers());
  request.mutable_save()->set_checkpoint(for_checkpoint);
  const bool followers_save = numbers.followers() != entry_.snapshot().followers();
  absl::Status status;
  const auto saved = cluster_.Send(
      std::vector(followers_save ? cluster_.followers() : 0, request), [&](uint64_t ticket) {
        if (ticket == 0 && followers_save) return;
        status = SaveRecord(*folder_, numbers.lead(), std::move(image));
      });
  status.Update(saved.status());
  if (!status.ok()) {
    folder_->records().Remove(storage::ModelFolder::StateKey(numbers.lead())).IgnoreError();
    return status;
  }
  context_.Pass(Point::kSaved);
  RETURN_IF_ERROR(WriteEntry(entry));
  context_.Pass(Point::kRecorded);

  RETURN_IF_ERROR(job.InTurn([&](Committer& committer, const Coordinator& /*coordinator*/) {
    committer.NoteSnapshot(numbers.followers());
    return absl::OkStatus();
  }));
  const std::shared_ptr<storage::Log> log = job.log();
  WarnOnFailure(log->Truncate(position), "empty the log of");
  if (context_.disk.IsShort()) log->DropSpareFiles();
  Prune(&job);
  const absl::MutexLock lock(&mu_);
  saved_changes_ = changes;
  saved_bytes_ = logged_bytes;
  saved_step_ = step;
  saved_at_ = start;
  trimmed_ = false;
  return absl::OkStatus();
}

absl::StatusOr<v1::Checkpoint> Snapshotter::Checkpoint(Job* job,
                                                       stored::CheckpointEntry checkpoint) {
  // A checkpoint keeps its record for good, so the disk needs room for one more record than before.
  if (job != nullptr) {
    RETURN_IF_ERROR(context_.disk.CheckRoom(job->summary()->state_bytes, "a checkpoint"));
    RETURN_IF_ERROR(Snapshot(*job, Occasion::kCheckpoint));
  }
  *checkpoint.mutable_record() = entry_.snapshot();
  return checkpoints_.Add(std::move(checkpoint));
}

absl::Status Snapshotter::TakeAutomaticCheckpoint(Job& job) {
  RETURN_IF_ERROR(context_.disk.CheckRoom(job.summary()->state_bytes, "a checkpoint"));
  RETURN_IF_ERROR(Snapshot(job, Occasion::kCheckpoint));
  ASSIGN_OR_RETURN(const auto manifest,
                   DescribeRecord(context_, *folder_, entry_.snapshot().lead()));
  const uint64_t step = manifest.model().rounds().step();
  const absl::Time now = absl::Now();
  if (!manifest.model().diverged()) {
    stored::CheckpointEntry checkpoint;
    checkpoint.mutable_checkpoint()->set_automatic(true);
    checkpoint.mutable_checkpoint()->set_name(absl::StrCat(
        absl::FormatTime("auto-%Y%m%d-%H%M%S", now, absl::UTCTimeZone()), "-step-", step));
    if (!checkpoints_.Find(checkpoint.checkpoint().name()).ok()) {
      RETURN_IF_ERROR(Checkpoint(nullptr, std::move(checkpoint)).status());
    }
  }
  {
    const absl::MutexLock lock(&mu_);
    checkpointed_at_ = now;
    checkpointed_step_ = step;
  }
  if (manifest.model().diverged()) return absl::OkStatus();

  std::vector<v1::Checkpoint> automatic;
  for (const stored::CheckpointEntry& each : checkpoints_.List()) {
    if (each.checkpoint().automatic()) automatic.push_back(each.checkpoint());
  }
  const bool short_of_room = !context_.disk.CheckRoom(job.summary()->state_bytes, "").ok();
  for (const std::string& surplus :
       SurplusAutomatic(automatic, context_.options.keep_checkpoints, short_of_room)) {
    RETURN_IF_ERROR(checkpoints_.Remove(surplus));
  }
  Prune(&job);
  return absl::OkStatus();
}

absl::Status Snapshotter::KeepSnapshotBefore(const std::string& kind, uint64_t generation) {
  stored::CheckpointEntry checkpoint;
  checkpoint.mutable_checkpoint()->set_name(absl::StrCat(PrefixOf(kind), generation));
  if (!entry_.has_snapshot() || checkpoints_.Find(checkpoint.checkpoint().name()).ok()) {
    return absl::OkStatus();
  }
  if (kind == "divergence") {
    ASSIGN_OR_RETURN(const auto saved,
                     DescribeRecord(context_, *folder_, entry_.snapshot().lead()));
    if (saved.model().diverged()) return absl::OkStatus();
  }
  RETURN_IF_ERROR(Checkpoint(nullptr, std::move(checkpoint)).status());
  return kind == "restore" ? absl::OkStatus() : RemoveSurplus(kind);
}

absl::Status Snapshotter::RemoveSurplus(const std::string& kind) {
  std::vector<v1::Checkpoint> kept;
  for (const stored::CheckpointEntry& each : checkpoints_.List()) {
    // A user may choose such a name too, but that checkpoint has a request id.
    if (each.checkpoint().name().starts_with(PrefixOf(kind)) && each.request_id() == 0) {
      kept.push_back(each.checkpoint());
    }
  }
  for (const std::string& surplus : SurplusReplaced(kept)) {
    RETURN_IF_ERROR(checkpoints_.Remove(surplus));
  }
  return absl::OkStatus();
}

absl::Status Snapshotter::RemoveCheckpoint(Job* job, const std::string& name) {
  RETURN_IF_ERROR(checkpoints_.Remove(name));
  Prune(job);
  return absl::OkStatus();
}

absl::StatusOr<v1::RestoreResponse> Snapshotter::Restore(Job* job,
                                                         const stored::CheckpointEntry& checkpoint,
                                                         const stored::Manifest& manifest,
                                                         uint64_t request_id) {
  // A state that a shard has lost cannot be kept, so the last snapshot stands in for it.
  if (const absl::Status saved = job ? Snapshot(*job, Occasion::kCheckpoint) : absl::OkStatus();
      !absl::IsDataLoss(saved)) {
    RETURN_IF_ERROR(saved);
  }
  ASSIGN_OR_RETURN(const uint64_t generation, NewGeneration(context_.volume));
  const absl::Status kept = KeepSnapshotBefore("restore", generation);
  if (!absl::IsDataLoss(kept)) RETURN_IF_ERROR(kept);

  stored::LogEntry first;
  stored::RolledBack& restored = *first.mutable_rolled_back();
  restored.set_generation(generation);
  *restored.mutable_record() = checkpoint.record();
  restored.set_restore_request_id(request_id);
  const auto note_reached = [&](const stored::ModelHeader& header) {
    restored.set_reused_steps(std::max(header.reused_steps(), header.rounds().step() + 1));
  };
  if (job != nullptr) {
    RETURN_IF_ERROR(job->InTurn([&](Committer& committer, const Coordinator& /*coordinator*/) {
      note_reached(committer.replica().header());
      return absl::OkStatus();
    }));
  } else if (manifest.model().published()) {
    // Its log cannot be read, so the snapshot has the highest version that is known.
    const auto snapshot = DescribeRecord(context_, *folder_, entry_.snapshot().lead());
    if (snapshot.ok()) note_reached(snapshot->model());
  }
  v1::RestoreResponse& response = *restored.mutable_restore_response();
  response.set_generation(generation);
  response.set_step(manifest.model().rounds().step());
  const std::string replaced = absl::StrCat(PrefixOf("restore"), generation);
  if (checkpoints_.Find(replaced).ok()) response.set_saved_as(replaced);

  const auto commit = [&] {
    ASSIGN_OR_RETURN(const auto log, folder_->CreateLog(generation));
    RETURN_IF_ERROR(log->Append(context_.volume.term(), first, {}).status());
    stored::CatalogEntry entry = entry_;
    *entry.mutable_snapshot() = checkpoint.record();
    entry.set_timeline(generation);
    entry.set_unlogged(false);
    return WriteEntry(std::move(entry));
  };
  if (absl::Status status = commit(); !status.ok()) {
    // Each try makes its own checkpoint, so a failed one removes it. If the commit is in doubt, the
    // volume refuses the removal, and the checkpoint stays.
    checkpoints_.Remove(replaced).IgnoreError();
    return status;
  }
  WarnOnFailure(RemoveSurplus("restore"), "remove the old checkpoints of");
  return response;
}

void Snapshotter::Prune(Job* job) {
  // With a commit in doubt, there is no telling which records the catalog names.
  if (!context_.volume.health().ok()) return;
  WarnOnFailure(PruneFollowers(job), "free the followers' space of");
  WarnOnFailure(PruneHere(job), "free the space of");
  WarnOnFailure(folder_->Replicate(), "free the standbys' space of");
}

void Snapshotter::TrimLogs(Job& job) {
  peer::Request::Prune options;
  options.set_idle(true);
  PruneFollowers(&job, options).IgnoreError();  // A follower that misses this just keeps its files.
  if (const std::shared_ptr<storage::Log> log = job.log()) log->DropSpareFiles();
  folder_->Replicate(peer::TIDYING_TRIM).IgnoreError();
  const absl::MutexLock lock(&mu_);
  trimmed_ = true;
}

absl::Status Snapshotter::PruneHere(Job* job) {
  std::set<uint64_t> kept = {entry_.snapshot().lead()};
  for (const stored::CheckpointEntry& each : checkpoints_.List()) kept.insert(each.record().lead());
  ASSIGN_OR_RETURN(const std::vector<uint64_t> records, folder_->ListStates());
  for (const uint64_t record : records) {
    if (kept.contains(record)) continue;
    RETURN_IF_ERROR(folder_->records().Remove(storage::ModelFolder::StateKey(record)));
  }
  RETURN_IF_ERROR(folder_->RemoveLogsBefore(entry_.timeline()));

  // Only a job knows which blobs its log refers to, and which its workers have yet to push.
  const BlobStore blobs(context_, folder_);
  ASSIGN_OR_RETURN(const std::vector<std::string> keys, blobs.List());
  if (keys.empty() || job == nullptr) return absl::OkStatus();
  stored::ModelHeader current;
  RETURN_IF_ERROR(job->InTurn([&](Committer& committer, const Coordinator& coordinator) {
    current = committer.replica().header();
    *current.mutable_rounds() = coordinator.roster().Save();
    return absl::OkStatus();
  }));
  std::set<std::string> needed;
  ListBlobs(current, needed);
  for (const uint64_t record : kept) {
    if (record == 0) continue;
    ASSIGN_OR_RETURN(const stored::Manifest manifest, DescribeRecord(context_, *folder_, record));
    ListBlobs(manifest.model(), needed);
  }
  return blobs.Prune(keys, needed, current);
}

absl::Status Snapshotter::PruneFollowers(Job* job, peer::Request::Prune options) {
  if (cluster_.followers() == 0) return absl::OkStatus();
  peer::Request request = RequestAbout(folder_->id(), entry_.name());
  peer::CommitPoint& point = *request.mutable_point();
  point.set_snapshot(entry_.snapshot().followers());
  point.set_timeline(entry_.timeline());
  peer::Request::Prune& prune = *request.mutable_prune() = std::move(options);
  prune.add_records(point.snapshot());
  for (const stored::CheckpointEntry& each : checkpoints_.List()) {
    prune.add_records(each.record().followers());
  }
  if (job != nullptr) {
    RETURN_IF_ERROR(job->InTurn([&](Committer& committer, const Coordinator& coordinator) {
      point = committer.point();
      prune.set_last_session(coordinator.roster().last_session());
      for (const auto& [worker, seat] : coordinator.roster().seats()) {
        if (!coordinator.IsLive(seat)) continue;
        stored::Seat& live = *prune.add_seats();
        live.set_session(seat.stored.session());
        live.set_sequence(seat.stored.sequence());
      }
      return absl::OkStatus();
    }));
  }
  return cluster_.SendToAll(request).status();
}

}  // namespace stepwell::server
