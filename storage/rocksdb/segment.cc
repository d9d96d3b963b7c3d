#include "storage/rocksdb/segment.h"

#include <xxhash.h>

#include <algorithm>
#include <memory>
#include <string>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "storage/rocksdb/coding.h"
#include "storage/rocksdb/rocks_status.h"

namespace stepwell::storage {
namespace {

// Chunks smaller than this are gathered, since copying them costs less than a system call each.
constexpr size_t kGatherBytes = size_t{32} << 10;

// The disk is handed each stripe of this size as soon as it is complete, so it works while the next
// is copied and the final sync has little left to wait for.
constexpr uint64_t kStripeBytes = uint64_t{1} << 20;

uint64_t ExtendChecksum(uint64_t checksum, const Buffer& chunk) {
  return XXH3_64bits_withSeed(chunk.bytes().data(), chunk.size(), checksum);
}

class StripedWriter {
 public:
  StripedWriter(rocksdb::WritableFile& file, uint64_t size)
      : file_(file), size_(size), handed_over_(size) {}

  absl::Status Add(const rocksdb::Slice& bytes) {
    if (bytes.size() >= kGatherBytes) {
      RETURN_IF_ERROR(WriteGathered());
      return Write(bytes);
    }
    gathered_ += bytes.ToStringView();
    return gathered_.size() >= kStripeBytes ? WriteGathered() : absl::OkStatus();
  }

  absl::Status Finish() {
    RETURN_IF_ERROR(WriteGathered());
    RETURN_IF_ERROR(FromRocks(file_.Flush()));
    return FromRocks(file_.Sync());
  }

 private:
  absl::Status WriteGathered() {
    if (gathered_.empty()) return absl::OkStatus();
    RETURN_IF_ERROR(Write(gathered_));
    gathered_.clear();
    return absl::OkStatus();
  }

  absl::Status Write(const rocksdb::Slice& bytes) {
    RETURN_IF_ERROR(FromRocks(file_.Append(bytes)));
    size_ += bytes.size();
    // Only whole stripes: a page that is under way must not be written to again.
    const uint64_t complete = size_ - size_ % kStripeBytes;
    if (complete <= handed_over_) return absl::OkStatus();
    RETURN_IF_ERROR(FromRocks(file_.RangeSync(handed_over_, complete - handed_over_)));
    handed_over_ = complete;
    return absl::OkStatus();
  }

  rocksdb::WritableFile& file_;
  uint64_t size_;
  uint64_t handed_over_;
  std::string gathered_;
};

}  // namespace

absl::StatusOr<Extent> AppendToSegment(const Folder& folder, uint64_t segment, uint64_t size,
                                       std::span<const BufferRef> chunks) {
  // Opening costs microseconds, and saves holding a descriptor for every model.
  const bool is_new = size == 0;
  const std::string path = folder.File(segment);
  std::unique_ptr<rocksdb::WritableFile> file;
  RETURN_IF_ERROR(FromRocks(is_new ? folder.env().NewWritableFile(path, &file, {})
                                   : folder.env().ReopenWritableFile(path, &file, {})));

  Extent extent{.segment = segment, .offset = size};
  const auto write = [&]() -> absl::Status {
    StripedWriter writer(*file, size);
    for (const BufferRef& chunk : chunks) {
      RETURN_IF_ERROR(writer.Add(AsSlice(chunk->bytes())));
      extent.checksum = ExtendChecksum(extent.checksum, *chunk);
    }
    RETURN_IF_ERROR(writer.Finish());
    return is_new ? folder.Sync() : absl::OkStatus();
  };
  if (absl::Status status = write(); !status.ok()) {
    if (is_new) {
      folder.Discard(segment);
    } else {
      WarnIfNotFreed(file->Truncate(size));
    }
    return status;
  }
  return extent;
}

absl::Status CheckSegmentHolds(const Folder& folder, const Extent& extent,
                               std::span<const uint64_t> sizes) {
  const std::string path = folder.File(extent.segment);
  uint64_t left = 0;
  RETURN_IF_ERROR(FromRocks(folder.env().GetFileSize(path, &left)));
  const auto take = [&](uint64_t size) { return std::exchange(left, left - size) >= size; };
  if (take(extent.offset) && std::ranges::all_of(sizes, take)) return absl::OkStatus();
  return StateLost(path, " ends early");
}

absl::Status ReadFromSegment(const Folder& folder, const Extent& extent,
                             std::span<const BufferRef> chunks) {
  const std::string path = folder.File(extent.segment);
  std::unique_ptr<rocksdb::RandomAccessFile> file;
  RETURN_IF_ERROR(FromRocks(folder.env().NewRandomAccessFile(path, &file, {})));

  uint64_t offset = extent.offset;
  uint64_t checksum = 0;
  for (const BufferRef& chunk : chunks) {
    rocksdb::Slice read;
    // RocksDB reports a read of no bytes as an error.
    if (const std::span<char> out = chunk->as<char>(); !out.empty()) {
      RETURN_IF_ERROR(FromRocks(file->Read(offset, out.size(), &read, out.data())));
    }
    if (read.size() != chunk->size()) return StateLost(path, " ends early");
    offset += chunk->size();
    checksum = ExtendChecksum(checksum, *chunk);
  }
  if (checksum != extent.checksum) return StateLost("wrong checksum in ", path);
  return absl::OkStatus();
}

}  // namespace stepwell::storage
