#include "server/memlog/log_file.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "base/errors.h"
#include "base/text.h"

namespace stepwell::server {
namespace {

constexpr uint64_t kRoomForCount = 128;

std::string LastError() { return std::generic_category().message(errno); }

uint64_t EventsIn(std::span<const MemoryEventRef> events) {
  uint64_t count = 0;
  for (const MemoryEventRef& event : events) count += event->has_dropped() ? event->dropped() : 1;
  return count;
}

}  // namespace

absl::StatusOr<std::unique_ptr<MemoryLogFile>> MemoryLogFile::Create(
    const std::filesystem::path& path, uint64_t limit) {
  namespace fs = std::filesystem;
  std::error_code error;
  if (const fs::file_status there = fs::status(path, error);
      fs::exists(there) && !fs::is_regular_file(there)) {
    return InvalidArgument(Quoted(path), " is not a regular file");
  }
  // A link stays where it is, and what it points to is set aside.
  if (const fs::path target = fs::canonical(path, error); !error && !fs::is_empty(target, error)) {
    fs::rename(target, target.native() + ".previous", error);
    if (error) return Unavailable("cannot set aside ", Quoted(path), ": ", error.message());
  }
  const int descriptor = open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
  if (descriptor < 0) return Unavailable("cannot create ", Quoted(path), ": ", LastError());
  return std::make_unique<MemoryLogFile>(descriptor, formats::MemoryFormatFor(path), limit);
}

MemoryLogFile::~MemoryLogFile() {
  close(descriptor_);
  if (left_out_ > 0) spdlog::warn("the memory log lacks its last {} events", left_out_);
}

void MemoryLogFile::Append(std::span<const MemoryEventRef> events) {
  if (events.empty()) return;
  std::string bytes;
  size_t kept = 0;
  for (; !closed_ && kept < events.size(); ++kept) {
    const size_t before = bytes.size();
    formats::AppendMemoryEvent(*events[kept], format_, bytes);
    if (size_ + bytes.size() + kRoomForCount <= limit_) continue;
    bytes.resize(before);
    Close(absl::StrCat("it has reached its --memory-log-limit of ", FormatBytes(limit_)));
    break;
  }
  if (kept > 0) {
    if (const absl::Status status = WriteTail(bytes); status.ok()) {
      size_ += bytes.size();
    } else {
      kept = 0;
      Close(std::string(status.message()));
    }
  }
  if (!closed_) return;

  left_out_ += EventsIn(events.subspan(kept));
  formats::MemoryEvent count;
  count.set_dropped(left_out_);
  count.set_time_micros(events.back()->time_micros());
  bytes.clear();
  formats::AppendMemoryEvent(count, format_, bytes);
  WriteTail(bytes).IgnoreError();  // The next call tries again.
}

absl::Status MemoryLogFile::WriteTail(const std::string& bytes) const {
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t written = pwrite(descriptor_, bytes.data() + done, bytes.size() - done,
                                   static_cast<off_t>(size_ + done));
    if (written < 0 && errno == EINTR) continue;
    if (written <= 0) return Unavailable("a write failed: ", LastError());
    done += written;
  }
  // A write that failed may have left part of its events.
  if (closed_ && ftruncate(descriptor_, static_cast<off_t>(size_ + bytes.size())) != 0) {
    return Unavailable("a write failed: ", LastError());
  }
  return absl::OkStatus();
}

void MemoryLogFile::Close(const std::string& reason) {
  closed_ = true;
  spdlog::warn("the memory log only counts events from now on, because {}", reason);
}

}  // namespace stepwell::server
