#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/model/observer.h"
#include "server/model/options.h"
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

  bool journaling() const { return options.durability == Durability::kJournal; }

  // ResourceExhausted, saying what the room was wanted for, unless the disk has room for `bytes`
  // with a margin left for the small writes that delete things.
  absl::Status CheckDiskRoom(uint64_t bytes, const char* purpose) const;

  const ModelOptions options;
  storage::Volume& volume;
  Observer& observer;
  Workspace workspace;

 private:
  absl::Mutex label_mu_;  // Held from reading the volume's label to saving it.
};

}  // namespace stepwell::server
