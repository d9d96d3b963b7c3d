#pragma once

#include <atomic>
#include <cstdint>
#include <map>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "server/model/observer.h"
#include "server/model/options.h"
#include "server/model/overview.h"
#include "server/shard/workspace.h"
#include "storage/volume.h"

namespace stepwell::server {

// What all the models of a server share. Thread-safe.
class Context {
 public:
  Context(storage::Volume& volume, const ModelOptions& options, Observer& observer);

  // A number that this volume has never given out. It is at least the Unix time in microseconds, so
  // that a volume put back from a backup does not repeat one either. Blocks.
  absl::StatusOr<uint64_t> NewGeneration() ABSL_LOCKS_EXCLUDED(label_mu_);

  // Records whether steps are being taken that the journal does not have. Blocks.
  absl::Status SetUnjournaled(bool unjournaled) ABSL_LOCKS_EXCLUDED(label_mu_);

  // Changes the volume's label durably. Blocks.
  absl::Status EditLabel(absl::FunctionRef<void(stored::VolumeLabel&)> edit)
      ABSL_LOCKS_EXCLUDED(label_mu_);

  void Pass(Point point) const {
    if (options.at_point) options.at_point(point);
  }

  // Gives back pooled memory that has lain idle for long. For one thread at a time.
  void TrimIfDue();

  // The facts about this server, without models or shards.
  v1::GetStatusResponse Status() const;
  Overview Survey() const;

  bool journaling() const { return options.durability == Durability::kJournal; }

  // Notes how large a model's next snapshot will be: 0 once the model is deleted.
  void SetSnapshotBytes(uint64_t model, uint64_t bytes) ABSL_LOCKS_EXCLUDED(sizes_mu_);

  // ResourceExhausted, saying what the room was wanted for, unless `bytes` would leave room on the
  // disk for a snapshot of any model. Only a snapshot frees a journal, so nothing may take that.
  absl::Status CheckDiskRoom(uint64_t bytes, const char* purpose) const;

  uint64_t largest_snapshot() const { return largest_snapshot_; }

  const ModelOptions options;
  storage::Volume& volume;
  Observer& observer;
  Workspace workspace;

 private:
  absl::Mutex label_mu_;  // Held from reading the volume's label to saving it.

  absl::Time last_trim_ = absl::Now();

  absl::Mutex sizes_mu_;
  std::map<uint64_t, uint64_t> snapshot_bytes_ ABSL_GUARDED_BY(sizes_mu_);
  std::atomic<uint64_t> largest_snapshot_ = 0;
};

}  // namespace stepwell::server
