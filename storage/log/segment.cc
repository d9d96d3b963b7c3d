#include "storage/log/segment.h"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "base/errors.h"
#include "base/random_id.h"
#include "base/status_macros.h"

namespace stepwell::storage {
namespace {

constexpr uint64_t kFramesOffset = 2 * kBlockBytes;
constexpr uint64_t kSmallestFile = uint64_t{64} << 10;
// A file doubles, but reserves no more than about 16 frames ahead, within these bounds.
constexpr uint64_t kLeastGrowth = uint64_t{1} << 20;
constexpr uint64_t kMostGrowth = uint64_t{16} << 20;

}  // namespace

uint64_t Segment::Mark::Sum() const { return XXH3_64bits(this, offsetof(Mark, checksum)); }

absl::Status Segment::Create() {
  ASSIGN_OR_RETURN(file_, files_.Open(path_, FileSystem::Mode::kCreate));
  RETURN_IF_ERROR(file_->Resize(kSmallestFile));
  size_ = kSmallestFile;
  return files_.SyncDirectory(path_.parent_path());
}

absl::Status Segment::Load() {
  ASSIGN_OR_RETURN(const auto file, files_.Open(path_, FileSystem::Mode::kRead));
  ASSIGN_OR_RETURN(size_, file->Size());
  for (uint64_t at = 0; at < kFramesOffset && at + sizeof(Mark) <= size_; at += kBlockBytes) {
    Mark mark;
    RETURN_IF_ERROR(file->Read(at, std::as_writable_bytes(std::span(&mark, 1))));
    if (mark.checksum == mark.Sum() && mark.sequence > mark_.sequence) mark_ = mark;
  }
  return absl::OkStatus();
}

absl::Status Segment::Scan(uint64_t after, std::deque<FramePlace>& places) {
  ASSIGN_OR_RETURN(const auto file, files_.Open(path_, FileSystem::Mode::kRead));
  const bool skips_marked = mark_.last <= after;
  uint64_t position = skips_marked ? mark_.last + 1 : mark_.first;
  FramePlace place = {number_, mark_.salt, skips_marked ? mark_.end : kFramesOffset};

  while (position <= mark_.last) {
    const absl::StatusOr<FrameReader> frame = FrameReader::Open(*file, place);
    if (!absl::IsDataLoss(frame.status())) RETURN_IF_ERROR(frame.status());
    const uint64_t found = frame.ok() ? frame->header().position : 0;
    if (found >= position && found <= std::max(position, after + 1)) {
      if (found > after) places.push_back(place);
      position = found + 1;
      place.offset += frame->header().bytes();
    } else if (position <= after && place.offset < std::min(mark_.end, size_)) {
      place.offset += kBlockBytes;  // The snapshot has this frame, so look for a later one.
    } else {
      return StateLost("frame ", std::max(position, after + 1), " in ", path_.string(),
                       " is damaged: ", frame.ok() ? "it is misplaced" : frame.status().message());
    }
  }
  if (place.offset != mark_.end) return StateLost(path_.string(), " does not match its mark");

  for (;; place.offset = mark_.end) {
    const absl::StatusOr<FrameReader> frame = FrameReader::Open(*file, place);
    if (frame.ok() &&
        (frame->header().position != mark_.last + 1 || frame->header().writer != mark_.writer)) {
      return absl::OkStatus();
    }
    const absl::Status whole = frame.ok() ? frame->Verify() : frame.status();
    if (!whole.ok()) return absl::IsDataLoss(whole) ? absl::OkStatus() : whole;
    if (++mark_.last > after) places.push_back(place);
    mark_.term = frame->header().term;
    mark_.end += frame->header().bytes();
  }
}

absl::Status Segment::Resume() {
  RETURN_IF_ERROR(Attach());
  RETURN_IF_ERROR(Sync());  // A mark must not reach the disk before what it vouches for.
  mark_.writer = RandomId();
  RETURN_IF_ERROR(WriteMark(mark_));
  return Sync();
}

absl::Status Segment::Begin(uint64_t after, uint64_t term) {
  frame_.reset();
  RETURN_IF_ERROR(Attach());
  RETURN_IF_ERROR(WriteMark({.salt = RandomId(),
                             .writer = RandomId(),
                             .first = after + 1,
                             .last = after,
                             .term = term,
                             .end = kFramesOffset}));
  return Sync();
}

FrameWriter& Segment::WriterFor(std::span<const BufferRef> chunks, uint64_t expected_bytes) {
  if (frame_ && frame_->IsContinuedBy(chunks)) return *frame_;
  return frame_.emplace(*file_, files_.write_buffers(), mark_.end, expected_bytes);
}

void Segment::WriteAhead(std::span<const BufferRef> chunks, uint64_t expected_bytes) {
  // Add starts over, and meets the error again if it lasts.
  if (!WriterFor(chunks, expected_bytes).WriteAhead(chunks).ok()) frame_.reset();
}

absl::StatusOr<FramePlace> Segment::Add(uint64_t term, const std::string& entry,
                                        std::span<const BufferRef> chunks) {
  FrameHeader header = MeasureFrame(entry, chunks);
  header.position = mark_.last + 1;
  header.term = std::max(term, mark_.term);
  header.writer = mark_.writer;
  header.attempt = ++attempts_;
  const FramePlace place = {number_, mark_.salt, mark_.end};
  RETURN_IF_ERROR(Reserve(header.bytes()));
  const absl::Status written =
      WriterFor(chunks, header.bytes()).Finish(header, place.salt, entry, chunks);
  frame_.reset();
  RETURN_IF_ERROR(written);
  mark_.last = header.position;
  mark_.term = header.term;
  mark_.end += header.bytes();
  return place;
}

absl::Status Segment::Commit() {
  RETURN_IF_ERROR(Sync());
  // The next sync takes the mark along. Without it the frames are still found.
  const absl::Status marked = WriteMark(mark_);
  return absl::IsResourceExhausted(marked) ? absl::OkStatus() : marked;
}

absl::Status Segment::Seal() {
  Mark mark = mark_;
  mark.sealed = 1;
  RETURN_IF_ERROR(WriteMark(mark));
  RETURN_IF_ERROR(Sync());
  frame_.reset();
  file_.reset();
  return absl::OkStatus();
}

uint64_t Segment::Shrink(uint64_t bytes) {
  frame_.reset();
  const uint64_t size = std::max({bytes, mark_.end, kSmallestFile});
  if (size >= size_ || !file_->Resize(size).ok()) return 0;
  return std::exchange(size_, size) - size;
}

absl::Status Segment::Wipe() {
  frame_.reset();
  RETURN_IF_ERROR(file_->Write(mark_.end, std::vector<std::byte>(size_ - mark_.end)));
  return Sync();
}

absl::Status Segment::Attach() {
  if (file_ != nullptr) return absl::OkStatus();
  ASSIGN_OR_RETURN(file_, files_.Open(path_, FileSystem::Mode::kWrite));
  return absl::OkStatus();
}

absl::Status Segment::WriteMark(Mark mark) {
  mark.sequence = mark_.sequence + (mark_unsynced_ ? 0 : 1);
  mark.checksum = mark.Sum();
  std::array<std::byte, kBlockBytes> block{};  // Part of a block would have to be read first.
  std::memcpy(block.data(), &mark, sizeof(mark));
  RETURN_IF_ERROR(file_->Write(mark.sequence % 2 * kBlockBytes, block));
  mark_ = mark;
  mark_unsynced_ = true;
  return absl::OkStatus();
}

absl::Status Segment::Sync() {
  RETURN_IF_ERROR(file_->Sync());
  mark_unsynced_ = false;
  return absl::OkStatus();
}

absl::Status Segment::Reserve(uint64_t frame_bytes) {
  const uint64_t needed = mark_.end + frame_bytes;
  if (needed <= size_) return absl::OkStatus();
  const uint64_t growth = std::min(size_, std::clamp(16 * frame_bytes, kLeastGrowth, kMostGrowth));
  uint64_t size = std::max(needed, RoundUpToBlocks(size_ + growth));
  absl::Status status = file_->Resize(size);
  if (absl::IsResourceExhausted(status) && size > needed) status = file_->Resize(size = needed);
  if (status.ok()) size_ = size;
  return status;
}

}  // namespace stepwell::storage
