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
#include "server/memlog/event_queue.h"
#include "server/memlog/log_file.h"
#include "tensor/memory_observer.h"

namespace stepwell::server {

// Turns what a device does into TensorFlow's memory events, for a file and for watchers. It listens
// only while it has one of those. A process has one, which makes its ids unique. Thread-safe.
class MemoryLog final : public MemoryObserver {
 public:
  static constexpr size_t kMostWatchers = 4;
  static constexpr size_t kQueueBytes = size_t{8} << 20;

  // Events come to its queue until the last copy is dropped, which must be before the log goes.
  using Watch = std::shared_ptr<MemoryEventQueue>;

  explicit MemoryLog(size_t queue_bytes = kQueueBytes) : queue_bytes_(queue_bytes) {}
  MemoryLog(const MemoryLog&) = delete;
  MemoryLog& operator=(const MemoryLog&) = delete;
  // Writes what is still waiting.
  ~MemoryLog() override;

  // Starts a thread that writes every event to `file`. At most once, before any watch.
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

  std::atomic<bool> stopping_ = false;
  std::thread writer_;
};

}  // namespace stepwell::server
