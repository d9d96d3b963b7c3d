#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/replica/turnstile.h"
#include "server/replica/warm_replicas.h"

namespace stepwell::server {

// How often a standby has compared its replayed state with the primary's record of that state.
struct Comparisons {
  std::atomic<uint64_t> made = 0;
  std::atomic<uint64_t> mismatched = 0;
};

// On a standby, applies one model's log to a replica as the frames arrive, so that a promotion has
// nothing to replay. No commit waits for it, and durability never depends on it. If anything goes
// wrong, it drops the replica and loads the next snapshot. Thread-safe.
class Replayer {
 public:
  // `make_room` frees some memory that other models hold, and returns whether it has. The
  // references must outlive the replayer.
  Replayer(Context& context, std::shared_ptr<storage::ModelFolder> folder, Comparisons& comparisons,
           std::function<bool()> make_room);

  // These two announce new frames and a changed folder, and do not block. `loaded` says whether the
  // primary has the model in memory.
  void OnFrames();
  void OnFolder(bool loaded);
  // How long the oldest unfinished work has been waiting. Does not block.
  absl::Duration lag() const ABSL_LOCKS_EXCLUDED(mu_);

  // Drops the replica, and loads none before the next OnFolder. Blocks.
  void Reset();
  // Drops the replica if the model is idle, until more frames come. Returns whether it did.
  bool LeaveIfIdle();
  // Ends its work in the background. Blocks.
  void Stop() { alarm_.Stop(); }
  // Call it after Stop. Applies the rest of the log and returns the replica, if there is one.
  // Blocks.
  std::optional<WarmReplica> Finish();

 private:
  // The record to start from, and the log that follows it.
  struct Base {
    uint64_t record = 0;
    uint64_t timeline = 0;
    uint64_t position = 0;
    uint64_t ticket = 0;
    uint64_t step = 0;
  };

  // A hash of the replica, at a position where the primary captured its state for a snapshot.
  struct Hash {
    uint64_t position = 0;
    uint64_t ticket = 0;
    bool with_rows = false;
    uint64_t value = 0;
  };

  void Wake();
  void Work();

  // The rest need the turn of `turnstile_`.
  void Advance(bool may_load);
  absl::StatusOr<std::optional<Base>> FindBase();
  absl::Status Load();
  absl::Status Follow();
  absl::Status NoteCapture(const stored::Captured& captured);
  absl::Status Compare();
  void Drop();

  Context& context_;
  const std::shared_ptr<storage::ModelFolder> folder_;
  Comparisons& comparisons_;
  const std::function<bool()> make_room_;
  std::atomic<bool> folder_changed_ = false;
  std::atomic<bool> wanted_ = false;

  // The turn of `turnstile_` guards the fields in this group.
  Turnstile turnstile_;
  std::optional<Base> base_;
  std::optional<WarmReplica> warm_;
  std::optional<Hash> hash_;
  uint64_t rows_compared_at_ = 0;  // The replica's logged bytes when rows were last hashed.

  mutable absl::Mutex mu_;
  // When the oldest work arrived that has not begun, and the oldest that is in progress.
  absl::Time due_since_ ABSL_GUARDED_BY(mu_) = absl::InfiniteFuture();
  absl::Time working_since_ ABSL_GUARDED_BY(mu_) = absl::InfiniteFuture();
  absl::Time framed_at_ ABSL_GUARDED_BY(mu_) = absl::InfinitePast();

  Alarm alarm_;
};

}  // namespace stepwell::server
