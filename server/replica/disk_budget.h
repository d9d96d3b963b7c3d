#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "storage/volume/volume.h"

namespace stepwell::server {

// Reserves room on a server's disk before it is used. Only a snapshot frees a log, so nothing else
// may take the room for the largest coming snapshot. Thread-safe; outlives its reservations.
class DiskBudget {
 public:
  // Keep it until the write has ended. Null stands for none.
  using Reservation = std::shared_ptr<const void>;

  explicit DiskBudget(const storage::Volume& volume) : volume_(volume) {}

  // Notes about how much a model's next snapshot will write: 0 if it needs none.
  void SetNextSnapshot(uint64_t model, uint64_t bytes) ABSL_LOCKS_EXCLUDED(mu_);
  // With less than this free, only snapshots and small changes are written.
  uint64_t kept_free() const ABSL_LOCKS_EXCLUDED(mu_);

  // Fails with ShortOfDisk if there is no room. `purpose` goes into the message.
  absl::StatusOr<Reservation> Reserve(uint64_t bytes, const char* purpose) ABSL_LOCKS_EXCLUDED(mu_);
  // As Reserve, but it only checks.
  absl::Status CheckRoom(uint64_t bytes, const char* purpose) const ABSL_LOCKS_EXCLUDED(mu_);

  // Whether it has less than twice what is kept free, so that no file should be kept for reuse.
  bool IsShort() const ABSL_LOCKS_EXCLUDED(mu_) { return !CheckRoom(kept_free(), "").ok(); }

  // Takes the room that was kept free for a snapshot. Hold the reservation until the record that
  // the snapshot replaces has been freed. Meanwhile, other reservations are judged as if the
  // snapshot had written nothing. If snapshots that are under way leave too little room, it waits
  // up to a minute for them to end.
  Reservation ReserveForSnapshot(uint64_t bytes) ABSL_LOCKS_EXCLUDED(mu_);

 private:
  absl::Status Check(uint64_t bytes, const char* purpose) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  uint64_t KeptFree() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // The `measured` free space, plus what the snapshots that are under way have written.
  uint64_t Free(uint64_t measured) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const storage::Volume& volume_;
  mutable absl::Mutex mu_;
  std::map<uint64_t, uint64_t> next_snapshots_ ABSL_GUARDED_BY(mu_);  // By model.
  std::multiset<uint64_t> sizes_ ABSL_GUARDED_BY(mu_);                // The same, in order.
  uint64_t reserved_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t for_snapshots_ ABSL_GUARDED_BY(mu_) = 0;
  // What was free when the latest snapshot began, less what has been reserved since.
  uint64_t free_before_snapshots_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace stepwell::server
