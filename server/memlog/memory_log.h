#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "server/memlog/log_file.h"
#include "tensor/memory_observer.h"

namespace stepwell::server {

// Events on their way to one reader. A writer never waits for room: what does not fit is counted.
// Thread-safe.
class MemoryEventQueue {
 public:
  // `capacity` is roughly the bytes of memory that the waiting events may take.
  explicit MemoryEventQueue(size_t capacity) : capacity_(capacity) {}

  // How much of that capacity `event` takes.
  static size_t Weigh(const formats::MemoryEvent& event);

  void Push(const MemoryEventRef& event, size_t weight) ABSL_LOCKS_EXCLUDED(mu_);

  // Removes and returns the waiting events, followed by a count of any that were dropped. To gather
  // a batch, it first waits for up to `patience`, or until the queue begins to fill.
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

// Turns what a device does into TensorFlow's memory events, for a file and for watchers. It listens
// only while it has one of those. A process has one, which makes its ids unique. Thread-safe.
class MemoryLog final : public MemoryObserver {
 public:
  static constexpr size_t kMostWatchers = 4;
  static constexpr size_t kQueueBytes = size_t{8} << 20;

  // Events come to its queue until the last copy is dropped, which must be before the log goes.
  using Watch = std::shared_ptr<MemoryEventQueue>;

  explicit MemoryLog(size_t queue_bytes = kQueueBytes) : queue_bytes_(queue_bytes) {}

  // Starts a thread that writes every event to `file`. At most once, before any watch. It
  // writes what is still waiting when the log is destroyed.
  void WriteTo(std::unique_ptr<MemoryLogFile> file);

  // ResourceExhausted if there are kMostWatchers already.
  absl::StatusOr<Watch> StartWatch() ABSL_LOCKS_EXCLUDED(mu_);

  int64_t BeginStep(std::string_view handle) override;
  std::unique_ptr<Trace> Allocated(const Buffer& buffer, const Origin& origin) override;
  void Output(const Buffer& buffer, const Origin& origin, int index) override;

 private:
  class BufferTrace;

  Watch AddQueue() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Emit(formats::MemoryEvent event) ABSL_LOCKS_EXCLUDED(mu_);

  const size_t queue_bytes_;
  std::atomic<int64_t> last_step_ = 0;
  std::atomic<int64_t> last_allocation_ = 0;

  absl::Mutex mu_;  // Gives every queue the same order. Never held during I/O.
  std::vector<MemoryEventQueue*> queues_ ABSL_GUARDED_BY(mu_);

  std::jthread writer_;  // Last, as it uses the others.
};

}  // namespace stepwell::server
