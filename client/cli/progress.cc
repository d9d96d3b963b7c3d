#include "client/cli/progress.h"

#include <unistd.h>

#include <algorithm>
#include <iostream>

#include "absl/time/clock.h"
#include "base/text.h"

namespace stepwell::cli {
namespace {

constexpr uint64_t kBarWidth = 30;
constexpr const char* kClearLine = "\r\x1b[K";

}  // namespace

Progress::Progress(ChunkSource& source, RowStream& rows, const char* verb, uint64_t total_bytes)
    : source_(source),
      rows_(rows),
      verb_(verb),
      total_bytes_(total_bytes),
      shown_(isatty(STDERR_FILENO) != 0) {}

Progress::~Progress() {
  if (shown_) std::cerr << kClearLine << std::flush;
}

absl::StatusOr<BufferRef> Progress::Next() {
  absl::StatusOr<BufferRef> chunk = source_.Next();
  failure_ = chunk.status();
  if (chunk.ok()) Count((*chunk)->size());
  return chunk;
}

absl::StatusOr<std::optional<RowSpan>> Progress::ReadRows() {
  absl::StatusOr<std::optional<RowSpan>> rows = rows_.ReadRows();
  failure_ = rows.status();
  if (rows.ok() && rows->has_value()) Count((*rows)->ids.size() * (*rows)->RowBytes());
  return rows;
}

void Progress::Count(uint64_t bytes) {
  bytes_ += bytes;
  if (shown_ && (bytes_ == total_bytes_ || absl::Now() > drawn_at_ + absl::Milliseconds(100))) {
    Draw();
  }
}

void Progress::Draw() {
  drawn_at_ = absl::Now();
  if (bytes_ > total_bytes_) {
    std::cerr << kClearLine << verb_ << " rows: " << FormatBytes(bytes_) << " so far" << std::flush;
    return;
  }
  const uint64_t filled =
      std::min(kBarWidth, kBarWidth * bytes_ / std::max<uint64_t>(total_bytes_, 1));
  std::cerr << kClearLine << verb_ << " [" << std::string(filled, '#')
            << std::string(kBarWidth - filled, '-') << "] " << FormatBytes(bytes_) << " of "
            << FormatBytes(total_bytes_) << (bytes_ >= total_bytes_ ? ", finishing" : "")
            << std::flush;
}

}  // namespace stepwell::cli
