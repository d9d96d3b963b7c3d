#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "storage/file_system.h"
#include "tensor/buffer.h"

namespace stepwell::storage {

// One frame of a log, as it lies in a file. It is whole blocks, so that writing one never touches
// another. It has a header, the chunks, an index of those, and the entry, with zeros in any gaps.
// The chunks come first so that they can be written before the entry is known.
//
// The header, the index and the entry are each followed by a checksum. The header's is seeded with
// a random salt, and the other two with the header's, so nothing that the file held before can pass
// for a frame.
struct FrameHeader {
  uint64_t position = 0;
  uint64_t term = 0;
  // `writer` identifies the opening of the file that wrote the frame. `attempt` counts that
  // writer's attempts to add a frame.
  uint64_t writer = 0;
  uint64_t attempt = 0;
  uint64_t chunks = 0;
  uint64_t index_offset = 0;  // From the start of the frame.
  uint64_t entry_bytes = 0;

  // The size of the whole frame.
  uint64_t bytes() const;
};

// One element of a frame's index.
struct ChunkNote {
  uint64_t bytes = 0;
  uint64_t checksum = 0;
};

inline constexpr uint64_t kChecksumBytes = sizeof(uint64_t);
inline constexpr uint64_t kHeaderBytes = sizeof(FrameHeader) + kChecksumBytes;

uint64_t Checksum(std::span<const std::byte> bytes, uint64_t seed = 0);

// Whether a chunk of this size starts a block, which lets the disk take it straight from memory.
constexpr bool StartsABlock(uint64_t bytes) {
  return bytes >= 16 * kBlockBytes && bytes % kBlockBytes == 0;
}

// Where a chunk goes in a frame that is filled up to `end`.
constexpr uint64_t ChunkOffset(uint64_t end, uint64_t bytes) {
  return StartsABlock(bytes) ? RoundUpToBlocks(end) : end;
}

struct FramePlace {
  uint64_t file = 0;  // The number that names it.
  uint64_t salt = 0;
  uint64_t offset = 0;
};

// The header of a frame with these contents, with only the sizes set.
FrameHeader MeasureFrame(const std::string& entry, std::span<const BufferRef> chunks);

// Reads one frame. DataLoss means that no whole frame is there.
class FrameReader {
 public:
  // Reads and checks all but the chunks. `file` must outlive the reader.
  static absl::StatusOr<FrameReader> Open(File& file, const FramePlace& place);

  const FrameHeader& header() const { return header_; }
  const std::string& entry() const { return entry_; }
  const std::vector<ChunkNote>& index() const { return index_; }

  absl::StatusOr<std::vector<BufferRef>> LoadChunks(Device& device) const;
  // Both read and check the chunks, with one in memory at a time. VisitChunks stops at the first
  // error from `visit`.
  using ChunkVisitor = absl::FunctionRef<absl::Status(std::span<const std::byte>)>;
  absl::Status VisitChunks(ChunkVisitor visit) const;
  absl::Status Verify() const;

 private:
  FrameReader(File& file, uint64_t offset) : file_(&file), offset_(offset) {}

  // Offsets are from the start of the frame. ReadPiece checks and returns the checksum that follows
  // the piece.
  absl::StatusOr<uint64_t> ReadPiece(uint64_t at, std::span<std::byte> out, uint64_t seed) const;
  absl::Status CheckZeros(uint64_t from, uint64_t to) const;
  absl::Status ReadChunks(const auto& allocate, ChunkVisitor visit) const;

  File* file_;
  uint64_t offset_;
  FrameHeader header_;
  std::vector<ChunkNote> index_;
  std::string entry_;
};

}  // namespace stepwell::storage
