#include "storage/rocksdb/journal_row.h"

#include <algorithm>

#include "base/copy.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "storage/rocksdb/coding.h"

namespace stepwell::storage {

std::string JournalRow::Encode(std::string_view entry, std::span<const BufferRef> chunks,
                               const Extent& extent) {
  std::string row =
      storage::Encode("", extent.segment, extent.offset, extent.checksum, chunks.size());
  for (const BufferRef& chunk : chunks) AppendNumber(row, chunk->size());
  AppendNumber(row, entry.size());
  row += entry;
  if (extent.segment == 0) {
    for (const BufferRef& chunk : chunks) row += AsSlice(chunk->bytes()).ToStringView();
  }
  return row;
}

absl::StatusOr<JournalRow> JournalRow::Decode(std::string_view bytes) {
  Decoder fields(bytes);
  JournalRow row;
  row.extent.segment = fields.Number();
  row.extent.offset = fields.Number();
  row.extent.checksum = fields.Number();
  for (uint64_t left = fields.Number(); left > 0 && fields.ok(); --left) {
    row.chunk_sizes.push_back(fields.Number());
  }
  row.entry = fields.Bytes(fields.Number());
  row.inline_chunks = fields.rest();
  if (row.extent.segment == 0) {
    for (const uint64_t size : row.chunk_sizes) fields.Bytes(size);
  }
  if (!fields.ok() || !fields.rest().empty()) return StateLost("a journal row is malformed");
  return row;
}

absl::StatusOr<std::vector<BufferRef>> LoadChunks(const JournalRow& row, const Folder& segments,
                                                  Device& device) {
  if (row.extent.segment != 0) {
    RETURN_IF_ERROR(CheckSegmentHolds(segments, row.extent, row.chunk_sizes));
  }
  std::vector<BufferRef> chunks;
  chunks.reserve(row.chunk_sizes.size());
  for (const uint64_t size : row.chunk_sizes) chunks.push_back(device.Allocate(size));

  if (row.extent.segment != 0) {
    RETURN_IF_ERROR(ReadFromSegment(segments, row.extent, chunks));
    return chunks;
  }
  Decoder source(row.inline_chunks);
  for (const BufferRef& chunk : chunks) {
    CopyBlock(AsBytes(source.Bytes(chunk->size())), chunk->bytes().data());
  }
  return chunks;
}

}  // namespace stepwell::storage
