#include "server/replica/log_writer.h"

#include <utility>

#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "server/tables/shortages.h"

namespace stepwell::server {

LogWriter::LogWriter(Context& context, std::shared_ptr<storage::ModelFolder> folder,
                     uint64_t timeline, std::shared_ptr<storage::Log> log)
    : volume_(context.volume),
      folder_(std::move(folder)),
      timeline_(timeline),
      log_(std::move(log)),
      alarm_(context.scheduler, Scheduler::Lane::kLogs, [this] { Work(); }) {
  folder_->ShareLog(timeline_, log_);
}

absl::StatusOr<uint64_t> LogWriter::Commit(absl::FunctionRef<absl::StatusOr<uint64_t>()> write) {
  absl::StatusOr<uint64_t> position;
  const absl::Status status = volume_.Commit([&] { return (position = write()).status(); });
  RETURN_IF_ERROR(absl::IsResourceExhausted(status) ? ShortOfDisk(status) : status);
  return position;
}

absl::StatusOr<uint64_t> LogWriter::Append(const stored::LogEntry& entry,
                                           std::span<const BufferRef> chunks) {
  ASSIGN_OR_RETURN(const uint64_t position,
                   Commit([&] { return log_->Append(volume_.term(), entry, chunks); }));
  RETURN_IF_ERROR(Replicate());
  return position;
}

absl::StatusOr<uint64_t> LogWriter::Add(const stored::LogEntry& entry,
                                        std::span<const BufferRef> chunks) {
  ASSIGN_OR_RETURN(const uint64_t position,
                   Commit([&] { return log_->Add(volume_.term(), entry, chunks); }));
  if (log_->unsynced_bytes() >= kLargeFrameBytes) {
    wanted_ = position;
    alarm_.RingWithin(absl::ZeroDuration());
  }
  return position;
}

absl::Status LogWriter::AwaitDurable(uint64_t position) {
  if (durable_ >= position) return absl::OkStatus();
  absl::Status status = volume_.TimeWrite([&] { return log_->Sync(position); });
  if (status.ok()) {
    RETURN_IF_ERROR(Replicate());
    synced_at_ = absl::GetCurrentTimeNanos();
    return status;
  }
  if (absl::IsResourceExhausted(status) || absl::IsCancelled(status)) {
    return Unavailable("the latest step is not durable: ", status.message());
  }
  return volume_.Commit([&] { return std::move(status); });
}

absl::Status LogWriter::Replicate() {
  const uint64_t synced = log_->last_position();
  RETURN_IF_ERROR(folder_->ReplicateLog(timeline_, log_));
  for (uint64_t known = durable_; known < synced;) {
    if (durable_.compare_exchange_weak(known, synced)) break;
  }
  return absl::OkStatus();
}

void LogWriter::WriteAhead(uint64_t position, std::span<const BufferRef> chunks,
                           uint64_t expected_bytes) {
  const absl::MutexLock lock(&mu_);
  ahead_ = {position, {chunks.begin(), chunks.end()}, expected_bytes};
  alarm_.RingWithin(absl::ZeroDuration());
}

void LogWriter::Work() {
  absl::ReleasableMutexLock lock(&mu_);
  Ahead ahead = std::exchange(ahead_, {});
  lock.Release();
  if (ahead.position > wanted_)
    log_->WriteAhead(ahead.position, ahead.chunks, ahead.expected_bytes);
  ahead = {};
  AwaitDurable(wanted_).IgnoreError();  // Those who wait for it are told.
}

}  // namespace stepwell::server
