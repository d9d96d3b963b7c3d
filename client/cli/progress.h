#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/time/time.h"
#include "client/cpp/piece_stream.h"
#include "tensor/chunks.h"

namespace stepwell::cli {

// Passes chunks and pieces on, and draws a bar on standard error if that is a terminal, until it is
// destroyed.
class Progress final : public ChunkSource, public PieceStream {
 public:
  // More than `total_bytes` may come, as a server does not say how many rows it will send.
  Progress(ChunkSource& source, PieceStream& pieces, const char* verb, uint64_t total_bytes);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() override;

  absl::StatusOr<BufferRef> Next() override;
  absl::StatusOr<std::optional<Piece>> ReadPiece() override;

  // The source's error, if the last read failed. It lets a caller tell that from a failure of the
  // code that consumes the chunks.
  const absl::Status& failure() const { return failure_; }

 private:
  void Count(uint64_t bytes);
  void Draw();

  ChunkSource& source_;
  PieceStream& pieces_;
  const char* const verb_;
  const uint64_t total_bytes_;
  const bool shown_;
  uint64_t bytes_ = 0;
  absl::Time drawn_at_ = absl::InfinitePast();
  absl::Status failure_;
};

}  // namespace stepwell::cli
