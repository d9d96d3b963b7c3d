#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "storage/rocksdb/segment.h"

namespace stepwell::storage {

// The value that commits a journal entry. Its views point into the bytes that it was decoded from.
struct JournalRow {
  // `extent` has segment 0 for chunks that go in the row itself.
  static std::string Encode(std::string_view entry, std::span<const BufferRef> chunks,
                            const Extent& extent);
  static absl::StatusOr<JournalRow> Decode(std::string_view bytes);

  Extent extent;
  std::vector<uint64_t> chunk_sizes;
  // A serialized stored::JournalEntry.
  std::string_view entry;
  std::string_view inline_chunks;
};

// The chunks of `row`, from the row or from its segment among `segments`.
absl::StatusOr<std::vector<BufferRef>> LoadChunks(const JournalRow& row, const Folder& segments,
                                                  Device& device);

}  // namespace stepwell::storage
