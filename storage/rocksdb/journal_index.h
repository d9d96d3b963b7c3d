#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "absl/synchronization/mutex.h"

namespace stepwell::storage {

// Which positions and segments each model's log holds. It does no I/O, so an append and a
// truncation that meet here do not wait for each other's disk. Thread-safe.
class JournalIndex {
 public:
  // Both ends are included.
  struct Range {
    uint64_t first = 0;
    uint64_t last = 0;
  };

  // The end of a segment.
  struct Tail {
    uint64_t segment = 0;
    uint64_t size = 0;
  };

  // Notes a committed entry, whose chunks end at `tail` unless its segment is 0. Ends any claim.
  void Add(uint64_t model, uint64_t position, Tail tail) ABSL_LOCKS_EXCLUDED(mu_);

  // Where the model's next chunks go. That segment is kept from Drop until Add or Abandon.
  Tail Claim(uint64_t model) ABSL_LOCKS_EXCLUDED(mu_);
  // Ends a claim that added nothing, and seals its segment.
  void Abandon(uint64_t model) ABSL_LOCKS_EXCLUDED(mu_);
  // Makes the next claim start a new segment.
  void Seal(uint64_t model) ABSL_LOCKS_EXCLUDED(mu_);

  // The positions held, if any, up to and including `through`.
  std::optional<Range> Held(uint64_t model, uint64_t through) const ABSL_LOCKS_EXCLUDED(mu_);
  // Forgets those positions, and returns the segments that no entry needs any more.
  std::vector<uint64_t> Drop(uint64_t model, uint64_t through) ABSL_LOCKS_EXCLUDED(mu_);

  std::vector<uint64_t> Models() const ABSL_LOCKS_EXCLUDED(mu_);
  std::set<uint64_t> Segments() const ABSL_LOCKS_EXCLUDED(mu_);

 private:
  struct Log {
    std::optional<Range> positions;
    // For each segment, the position of its last entry.
    std::map<uint64_t, uint64_t> segments;
    // The segment that may be appended to, or segment 0.
    Tail open;
    bool claimed = false;
  };

  mutable absl::Mutex mu_;
  std::map<uint64_t, Log> logs_ ABSL_GUARDED_BY(mu_);
  uint64_t last_segment_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace stepwell::storage
