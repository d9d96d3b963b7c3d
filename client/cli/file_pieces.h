#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "client/cpp/piece_stream.h"
#include "formats/models/naming.h"
#include "tensor/chunks.h"

namespace stepwell::cli {

// The chunks of a file's tensors. Then the rows of its tables and the contents of its attachments,
// about a frame at a time.
class FilePieces final : public ChunkSource, public PieceStream {
 public:
  // Both must outlive it.
  FilePieces(const storage::FileRecord& record, Device& device);

  absl::StatusOr<BufferRef> Next() override;

  // DataLoss, naming the table, for a row that no export of the manifest's step could have.
  absl::StatusOr<std::optional<Piece>> ReadPiece() override;

  // The size of all the rows, with floats as float32.
  uint64_t row_bytes() const;

 private:
  struct Run {
    const storage::ColumnSet* columns = nullptr;
    RowSpan kind;  // With no rows.
  };

  absl::Status Read(const Run& run);
  absl::StatusOr<std::optional<Piece>> ReadContents();

  const storage::FileRecord& record_;
  Device& device_;
  size_t tensor_ = 0;
  size_t chunk_ = 0;  // In that tensor.
  std::vector<Run> runs_;
  size_t run_ = 0;
  uint64_t row_ = 0;  // In that run.
  storage::ColumnRows held_;
  int attachment_ = 0;
  uint64_t byte_ = 0;  // In that attachment.
  std::vector<std::byte> contents_;
};

}  // namespace stepwell::cli
