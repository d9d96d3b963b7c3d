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

uint64_t BytesOf(const RowSpan& rows) { return rows.ids.size() * rows.RowBytes(); }
uint64_t BytesOf(const ContentsSpan& contents) { return contents.bytes.size(); }

}  // namespace

Progress::Progress(ChunkSource& source, PieceStream& pieces, const char* verb, uint64_t total_bytes)
    : source_(source),
      pieces_(pieces),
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

absl::StatusOr<std::optional<Piece>> Progress::ReadPiece() {
  absl::StatusOr<std::optional<Piece>> read = pieces_.ReadPiece();
  failure_ = read.status();
  if (!read.ok()) return read;
  if (const std::optional<Piece>& piece = *read)
    Count(std::visit([](const auto& each) { return BytesOf(each); }, *piece));
  return read;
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
