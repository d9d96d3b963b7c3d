#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "server/replica/context.h"
#include "server/replica/scheduler.h"
#include "storage/volume/model_folder.h"

namespace stepwell::server {

// Writes a replica's log, and has the disk work while a step is received, applied and sent. A
// frame is durable once this disk and every standby that is in sync have it. A failure that leaves
// one in doubt ends the volume's health. Thread-safe, but for one thread at a time adding frames.
class LogWriter {
 public:
  // From this size on, a frame repays handing it to another thread.
  static constexpr uint64_t kLargeFrameBytes = uint64_t{256} << 10;

  // `log` is that of `timeline` in `folder`.
  LogWriter(Context& context, std::shared_ptr<storage::ModelFolder> folder, uint64_t timeline,
            std::shared_ptr<storage::Log> log);

  const std::shared_ptr<storage::Log>& log() const { return log_; }
  // The last position that is known to be durable.
  uint64_t durable() const { return durable_; }
  // When AwaitDurable last made a frame durable.
  absl::Time synced_at() const { return absl::FromUnixNanos(synced_at_); }

  // As Log::Append and Log::Add. Add starts to write a large frame at once, on another thread. A
  // small one is written by whoever awaits it.
  absl::StatusOr<uint64_t> Append(const stored::LogEntry& entry, std::span<const BufferRef> chunks);
  absl::StatusOr<uint64_t> Add(const stored::LogEntry& entry, std::span<const BufferRef> chunks);

  // Blocks. Any failure is Unavailable, since the frame may yet count.
  absl::Status AwaitDurable(uint64_t position);

  // Runs Log::WriteAhead on another thread. Does not block.
  void WriteAhead(uint64_t position, std::span<const BufferRef> chunks, uint64_t expected_bytes)
      ABSL_LOCKS_EXCLUDED(mu_);

 private:
  struct Ahead {
    uint64_t position = 0;
    std::vector<BufferRef> chunks;
    uint64_t expected_bytes = 0;
  };

  absl::StatusOr<uint64_t> Commit(absl::FunctionRef<absl::StatusOr<uint64_t>()> write);
  absl::Status Replicate();
  void Work() ABSL_LOCKS_EXCLUDED(mu_);

  storage::Volume& volume_;
  const std::shared_ptr<storage::ModelFolder> folder_;
  const uint64_t timeline_;
  const std::shared_ptr<storage::Log> log_;
  std::atomic<uint64_t> durable_ = 0;
  std::atomic<uint64_t> wanted_ = 0;  // The position that Work is to make durable.
  std::atomic<int64_t> synced_at_ = 0;
  absl::Mutex mu_;
  Ahead ahead_ ABSL_GUARDED_BY(mu_);
  Alarm alarm_;
};

// Stands for a step that was applied before it was durable. No client may be shown that step until
// it is durable. An empty receipt counts as durable. Thread-safe.
struct Receipt {
  bool durable() const { return !writer || writer->durable() >= position; }
  absl::Status Await() const {
    return durable() ? absl::OkStatus() : writer->AwaitDurable(position);
  }

  std::shared_ptr<LogWriter> writer;
  uint64_t position = 0;
};

}  // namespace stepwell::server
