// Files read and written from start to end, through gzip or not.

#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <streambuf>
#include <string_view>

#include "absl/status/status.h"
#include "formats/models/shared_file.h"

struct gzFile_s;

namespace stepwell::storage {

struct CloseGzip {
  void operator()(gzFile_s* file) const;
};

// A failure looks like the end of the file, and status() tells them apart.
class ByteStream final : public std::streambuf {
 public:
  explicit ByteStream(std::shared_ptr<const SharedFile> file);

  const std::shared_ptr<const SharedFile>& file() const { return file_; }
  bool compressed() const;
  const absl::Status& status() const { return status_; }

  // The next bytes, at least a few hundred unless the file ends, without consuming them. Only at
  // the start.
  std::string_view Peek();

  // A parser holds a whole token in memory, so the stream fails if this is not called for long.
  void NoteProgress() { since_progress_ = 0; }

  absl::Status Read(std::span<std::byte> out);

  // For a file that is not compressed. Returns the offset of the bytes that it passes over.
  absl::StatusOr<uint64_t> Skip(uint64_t bytes);

 private:
  int_type underflow() override;

  const std::shared_ptr<const SharedFile> file_;
  std::unique_ptr<gzFile_s, CloseGzip> gzip_;
  absl::Status status_;
  std::array<char, 1 << 16> block_{};
  uint64_t consumed_ = 0;  // Through the end of `block_`.
  uint64_t since_progress_ = 0;
};

class ByteSink {
 public:
  // Writes from where `descriptor` is, and leaves it open.
  ByteSink(int descriptor, bool compress);

  absl::Status Write(std::span<const std::byte> bytes);
  absl::Status Write(std::string_view text) { return Write(std::as_bytes(std::span(text))); }
  absl::Status Finish();

  // Before any compression.
  uint64_t written() const { return written_; }

 private:
  const int descriptor_;
  std::unique_ptr<gzFile_s, CloseGzip> gzip_;
  uint64_t written_ = 0;
};

}  // namespace stepwell::storage
