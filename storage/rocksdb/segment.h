// A segment is an append-only file that holds the chunks of one model's large journal entries, back
// to back. RocksDB would write those bytes at least twice, and copy them more often than that.

#pragma once

#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "storage/rocksdb/folder.h"
#include "tensor/buffer.h"

namespace stepwell::storage {

// Where the chunks of one entry are.
struct Extent {
  uint64_t segment = 0;
  uint64_t offset = 0;
  uint64_t checksum = 0;
};

// Appends `chunks` durably to a segment of `size` bytes; a size of 0 creates it. After a failure
// their space has been given back if possible, and nothing more may be appended to that segment.
absl::StatusOr<Extent> AppendToSegment(const Folder& folder, uint64_t segment, uint64_t size,
                                       std::span<const BufferRef> chunks);

// StateLost unless the segment is long enough for chunks of these sizes, which can then be
// allocated safely.
absl::Status CheckSegmentHolds(const Folder& folder, const Extent& extent,
                               std::span<const uint64_t> sizes);

// Fills `chunks`, which have the sizes of those that were appended, and checks them.
absl::Status ReadFromSegment(const Folder& folder, const Extent& extent,
                             std::span<const BufferRef> chunks);

}  // namespace stepwell::storage
