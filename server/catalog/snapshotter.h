#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/catalog/checkpoints.h"
#include "server/job/job.h"

namespace stepwell::server {

// What one model keeps on disk: when it takes a snapshot, which records stay, and going back to
// one. In a cluster every shard writes its record at once, and the lead's catalog entry commits
// them all.
//
// One thread at a time makes the calls that block. A `job` that is null is not in memory.
class Snapshotter {
 public:
  // How far the snapshot is behind the job.
  struct Lag {
    uint64_t step = 0;  // The snapshot's.
    absl::Time taken_at;
    bool changed = false;
    uint64_t logged_bytes = 0;  // Since the snapshot.
  };

  // Why a snapshot is taken.
  enum class Occasion : uint8_t { kRoutine, kCheckpoint, kPurge };

  Snapshotter(Cluster& cluster, std::shared_ptr<storage::ModelFolder> folder,
              stored::CatalogEntry entry, Checkpoints& checkpoints);

  // Any thread may call these three, which do not block. `now` is the summary of the job's replica.

  Lag lag(const Replica::Summary& now) const ABSL_LOCKS_EXCLUDED(mu_);
  // How long until Maintain has something to do, if the job changes no more. May be infinite.
  absl::Duration TimeToNext(const Replica::Summary& now, bool finished) const;
  // Whether the log is so long that changes must wait for a snapshot.
  bool LogIsFull(const Replica::Summary& now) const;

  // The rest block.

  const stored::CatalogEntry& entry() const { return entry_; }
  // Call this when the snapshot, which is of `step`, has been loaded or inspected.
  void NoteLoaded(uint64_t step);
  // Records whether the model is taking steps that no log has.
  absl::Status SetUnlogged(bool unlogged);

  // Takes the snapshot or the automatic checkpoint that is due, if any, or trims idle logs.
  void Maintain(Job& job, bool finished);
  // Replaces the snapshot and empties the log, if anything has changed. A new model's first one
  // commits its creation.
  absl::Status Snapshot(Job& job, Occasion occasion = Occasion::kRoutine);
  // Leaves no deleted row in the snapshot or the log, on any shard. It suspends the job briefly.
  absl::Status Purge(Job& job);

  // Takes a snapshot, and keeps it as `checkpoint`, whose name must be free.
  absl::StatusOr<v1::Checkpoint> Checkpoint(Job* job, stored::CheckpointEntry checkpoint);
  // Keeps the current snapshot as the checkpoint "before-KIND-GENERATION", unless that exists.
  // `kind` is "damage", "divergence" or "restore".
  absl::Status KeepSnapshotBefore(const std::string& kind, uint64_t generation);
  absl::Status RemoveCheckpoint(Job* job, const std::string& name);

  // Keeps the state that is replaced as a checkpoint, and starts a timeline from `checkpoint`,
  // which has that `manifest`. `job` must be suspended, and must be ended afterwards.
  absl::StatusOr<v1::RestoreResponse> Restore(Job* job, const stored::CheckpointEntry& checkpoint,
                                              const stored::Manifest& manifest,
                                              uint64_t request_id);

  // Frees the records, logs and blobs that nothing needs any more, on every shard. What it fails to
  // free is left for the next prune.
  void Prune(Job* job);
  // Gives back the files that an idle model's logs keep for reuse, on every shard.
  void TrimLogs(Job& job);

 private:
  absl::Status WriteEntry(stored::CatalogEntry entry);
  absl::Status Save(Job& job, Occasion occasion);
  absl::Duration TimeToSnapshot(const Replica::Summary& now, bool finished) const;
  absl::Duration TimeToTrim(const Replica::Summary& now) const;
  absl::Duration TimeToCheckpoint(const Replica::Summary& now) const;
  absl::Status TakeAutomaticCheckpoint(Job& job);
  absl::Status RemoveSurplus(const std::string& kind);
  absl::Status PruneHere(Job* job);
  absl::Status PruneFollowers(Job* job, peer::Request::Prune options = {});
  void WarnOnFailure(const absl::Status& status, const char* action) const;

  Cluster& cluster_;
  Context& context_;
  const std::shared_ptr<storage::ModelFolder> folder_;
  Checkpoints& checkpoints_;
  const uint64_t disk_bytes_;
  stored::CatalogEntry entry_;

  mutable absl::Mutex mu_;
  // What the snapshot includes, in the counts of Replica::Summary.
  uint64_t saved_changes_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t saved_bytes_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t saved_step_ ABSL_GUARDED_BY(mu_) = 0;
  absl::Time saved_at_ ABSL_GUARDED_BY(mu_) = absl::Now();
  bool trimmed_ ABSL_GUARDED_BY(mu_) = false;  // Since the snapshot.
  absl::Time retry_at_ ABSL_GUARDED_BY(mu_) = absl::InfinitePast();
  // Of the latest automatic checkpoint. Both are read from the disk, so that restarts do not
  // postpone the next one.
  absl::Time checkpointed_at_ ABSL_GUARDED_BY(mu_);
  uint64_t checkpointed_step_ ABSL_GUARDED_BY(mu_) = 0;
};

// A number that this volume has never given out. It is at least the Unix time in microseconds, so
// that a volume put back from a backup does not repeat one either. Blocks.
absl::StatusOr<uint64_t> NewGeneration(storage::Volume& volume);

}  // namespace stepwell::server
