// One frame of a log, as it lies in a file. It is whole blocks, so that writing one never touches
// another. Its pieces are a header, the chunks' sizes, the entry, each chunk, and padding, and each
// piece is followed by its own checksum. The header's checksum is seeded with a random salt, and
// the others with the header's, so nothing that the file held before can pass for part of a frame.

#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "storage/file_system.h"
#include "tensor/buffer.h"

namespace stepwell::storage {

struct FrameHeader {
  uint64_t position = 0;
  uint64_t epoch = 0;
  // Which opening of the file wrote it, and which of that opening's attempts it was.
  uint64_t writer = 0;
  uint64_t attempt = 0;
  uint64_t bytes = 0;  // Of the whole frame.
  uint64_t entry_bytes = 0;
  uint64_t chunks = 0;
};

struct FramePlace {
  uint64_t file = 0;  // Its name.
  uint64_t salt = 0;
  uint64_t offset = 0;
};

// The header of a frame with these contents, with only the sizes set.
FrameHeader MeasureFrame(const std::string& entry, std::span<const BufferRef> chunks);

// Writes a frame in bounded memory, and does not sync it. A failure leaves no whole frame.
absl::Status WriteFrame(File& file, const FramePlace& place, const FrameHeader& header,
                        const std::string& entry, std::span<const BufferRef> chunks);

// Reads one frame. DataLoss means that no whole frame is there.
class FrameReader {
 public:
  // Reads and checks all that comes before the chunks. `file` must outlive the reader.
  static absl::StatusOr<FrameReader> Open(File& file, const FramePlace& place);

  const FrameHeader& header() const { return header_; }
  const std::string& entry() const { return entry_; }

  absl::StatusOr<std::vector<BufferRef>> LoadChunks(Device& device) const;
  // Checks the chunks, with one in memory at a time.
  absl::Status Verify() const;

 private:
  struct Cursor {
    uint64_t offset;
    uint64_t seed;
  };

  explicit FrameReader(File& file) : file_(&file) {}

  absl::StatusOr<uint64_t> ReadPiece(Cursor& at, std::span<std::byte> out) const;
  absl::Status ReadRest(const auto& allocate) const;

  File* file_;
  FrameHeader header_;
  std::vector<uint64_t> sizes_;
  std::string entry_;
  Cursor rest_{};
  uint64_t padding_ = 0;
};

}  // namespace stepwell::storage
