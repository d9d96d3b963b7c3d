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

// How often a standby has compared a state of its own with the primary's record of it.
struct Comparisons {
  std::atomic<uint64_t> made = 0;
  std::atomic<uint64_t> mismatched = 0;
};

// On a standby, keeps one model's replica up with its log, so that a promotion has nothing to
// replay. No commit waits for it, and what is durable never depends on it: if anything goes wrong
// it drops the replica, and loads the next snapshot. Thread-safe.
class Replayer {
 public:
  // `make_room` frees some memory that other models hold, and returns whether it has. The
  // references must outlive the replayer.
  Replayer(Context& context, std::shared_ptr<storage::ModelFolder> folder, Comparisons& comparisons,
           std::function<bool()> make_room);

  // These two say what has arrived, and do not block. `loaded` is as in peer.Folder.
  void OnFrames();
  void OnFolder(bool loaded);
  // How long it has had something to do. Does not block.
  absl::Duration lag() const ABSL_LOCKS_EXCLUDED(mu_);

  // Drops the replica, and loads none before the next OnFolder. Blocks.
  void Reset();
  // Drops the replica until more frames come, unless some have lately. Returns whether it has.
  bool LeaveIfIdle();
  // Ends its work in the background. Blocks.
  void Stop() { alarm_.Stop(); }
  // After that: returns the replica, if it has one that can follow the rest of the log. Blocks.
  std::optional<WarmReplica> Finish();

 private:
  // The record to start from, and the log that follows it.
  struct Base {
    uint64_t record = 0;
    uint64_t timeline = 0;
    uint64_t position = 0;
    uint64_t ticket = 0;
  };

  // Of the replica, at a state that the primary has captured.
  struct Hash {
    uint64_t position = 0;
    uint64_t ticket = 0;
    bool with_rows = false;
    uint64_t value = 0;
  };

  void Wake();
  void Work();

  // The rest run in a turn.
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

  // For whoever has the turn.
  Turnstile turnstile_;
  std::optional<Base> base_;
  std::optional<WarmReplica> warm_;
  std::optional<Hash> hash_;
  uint64_t rows_compared_at_ = 0;  // In the replica's count of logged bytes.

  mutable absl::Mutex mu_;
  // When the earliest came of what it has yet to begin on, and of what it is working on.
  absl::Time due_since_ ABSL_GUARDED_BY(mu_) = absl::InfiniteFuture();
  absl::Time working_since_ ABSL_GUARDED_BY(mu_) = absl::InfiniteFuture();
  absl::Time framed_at_ ABSL_GUARDED_BY(mu_) = absl::InfinitePast();

  Alarm alarm_;
};

}  // namespace stepwell::server
