#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "server/memlog/log_file.h"

namespace stepwell::server {

// Events on their way to one reader. A writer never waits for room: what does not fit is counted.
// Thread-safe.
class MemoryEventQueue {
 public:
  // `capacity` is roughly the bytes of memory that the waiting events may take.
  explicit MemoryEventQueue(size_t capacity) : capacity_(capacity) {}

  // What `event` takes of that.
  static size_t Weigh(const formats::MemoryEvent& event);

  void Push(const MemoryEventRef& event, size_t weight) ABSL_LOCKS_EXCLUDED(mu_);

  // All that is waiting, and then a count of any drops. To gather a batch, it first waits for up to
  // `patience`, or until the queue begins to fill.
  std::vector<MemoryEventRef> Take(absl::Duration patience) ABSL_LOCKS_EXCLUDED(mu_);

 private:
  bool Filling() const ABSL_SHARED_LOCKS_REQUIRED(mu_) {
    return weight_ > capacity_ / 16 || dropped_ > 0;
  }

  const size_t capacity_;
  absl::Mutex mu_;
  std::vector<MemoryEventRef> events_ ABSL_GUARDED_BY(mu_);
  size_t weight_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t dropped_ ABSL_GUARDED_BY(mu_) = 0;
  int64_t last_drop_micros_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace stepwell::server
