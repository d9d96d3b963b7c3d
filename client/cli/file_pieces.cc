#include "client/cli/file_pieces.h"

#include <algorithm>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "proto/frame_codec.h"

namespace stepwell::cli {

FilePieces::FilePieces(const storage::FileRecord& record, Device& device)
    : record_(record), device_(device) {
  for (const storage::TableColumns& table : record.tables) {
    const auto add = [&](const storage::ColumnSet& columns, v1::Rows::Form form) {
      const auto width = static_cast<uint32_t>(columns.width());
      runs_.push_back({&columns, {.index = table.index, .form = form, .width = width}});
    };
    add(table.rows, table.rows.has_steps() ? v1::Rows::FORM_RECORDS : v1::Rows::FORM_VALUES);
    add(table.sightings, v1::Rows::FORM_SIGHTINGS);
  }
}

absl::StatusOr<BufferRef> FilePieces::Next() {
  for (; tensor_ < record_.values.size(); ++tensor_, chunk_ = 0) {
    const storage::FileTensor& values = record_.values[tensor_];
    if (chunk_ == ChunkCount(values.elements())) continue;
    const auto held = storage::ElementTypeOf(values.type.floating ? DType::kF32 : DType::kI64);
    BufferRef chunk = device_.Allocate(ChunkElements(values.elements(), chunk_) * held.bytes);
    RETURN_IF_ERROR(values.Read(chunk_++ * kChunkElements, chunk->bytes(), held));
    return chunk;
  }
  return absl::InternalError("read past the last chunk");
}

uint64_t FilePieces::row_bytes() const {
  uint64_t sum = 0;
  for (const Run& run : runs_) sum += run.columns->rows() * run.kind.RowBytes();
  return sum;
}

absl::StatusOr<std::optional<Piece>> FilePieces::ReadPiece() {
  for (; run_ < runs_.size(); ++run_, row_ = 0) {
    const Run& run = runs_[run_];
    if (row_ == run.columns->rows()) continue;
    const std::string& table = record_.manifest.tensors(static_cast<int>(run.kind.index)).name();
    RETURN_IF_ERROR(Annotate(Read(run), "table ", Quoted(table)));
    RowSpan rows = run.kind;
    rows.ids = held_.ids;
    rows.steps = held_.steps;
    rows.floats = held_.floats;
    return rows;
  }
  return ReadContents();
}

absl::StatusOr<std::optional<Piece>> FilePieces::ReadContents() {
  for (; attachment_ < record_.manifest.attachments_size(); ++attachment_, byte_ = 0) {
    const storage::FileTensor& tensor = record_.attachments[attachment_];
    if (!HasFramedContents(record_.manifest.attachments(attachment_)) || byte_ == tensor.bytes()) {
      continue;
    }
    contents_.resize(std::min<uint64_t>(kFrameBytes, tensor.bytes() - byte_));
    RETURN_IF_ERROR(Annotate(tensor.Read(byte_ / tensor.type.bytes, contents_, tensor.type),
                             "tensor ", Quoted(tensor.name)));
    return ContentsSpan{.index = static_cast<uint32_t>(attachment_),
                        .offset = std::exchange(byte_, byte_ + contents_.size()),
                        .bytes = contents_};
  }
  return std::nullopt;
}

absl::Status FilePieces::Read(const Run& run) {
  const uint64_t count =
      std::clamp<uint64_t>(kFrameBytes / run.kind.RowBytes(), 1, run.columns->rows() - row_);
  RETURN_IF_ERROR(storage::ReadColumns(*run.columns, row_, count, held_));
  row_ += count;
  // The server would take a step of -1 as an order to delete the row.
  const uint64_t latest = record_.manifest.job().step();
  for (size_t row = 0; row < held_.steps.size(); ++row) {
    if (held_.steps[row] < 0 || std::cmp_greater(held_.steps[row], latest)) {
      return StateLost("row ", held_.ids[row], " was last touched at step ", held_.steps[row],
                       ", and the file is of step ", latest);
    }
  }
  return absl::OkStatus();
}

}  // namespace stepwell::cli
