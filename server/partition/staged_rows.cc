#include "server/partition/staged_rows.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "proto/read_elements.h"
#include "proto/tensors.h"
#include "server/optim/gradient_kernels.h"
#include "server/partition/limits.h"

namespace stepwell::server {

absl::Status StagedRows::CheckSlice(const v1::Tensor& table, const v1::Slice& slice,
                                    size_t data_bytes) const {
  const v1::Rows::Form form = slice.rows().form();
  if (!slice.has_rows() || !v1::Rows::Form_IsValid(form) ||
      (gradients_ && form != v1::Rows::FORM_VALUES) || !slice.floats().empty() ||
      !slice.ints().empty() || slice.offset() != 0) {
    return InvalidArgument(Describe(table), " takes ids with their ",
                           gradients_ ? "gradients" : "rows", ", as `rows` in a frame's data");
  }
  if (slice.rows().width() != WidthOf(table, form)) {
    return InvalidArgument(Describe(table), " has rows of width ", WidthOf(table, form), ", but ",
                           "those sent have width ", slice.rows().width());
  }
  if (!IsElementType(slice.dtype()) || slice.dtype() == v1::DTYPE_I64) {
    return InvalidArgument(Describe(table), " was sent with the wrong dtype; send its rows as ",
                           "float32, bfloat16, float16 or float64");
  }
  const size_t row_bytes = RowBatch::Shape{.form = form, .width = slice.rows().width()}.row_bytes();
  if (slice.count() > kMaxRowSliceBytes / row_bytes) {
    return InvalidArgument("a slice of ", Describe(table), " is over ",
                           FormatBytes(kMaxRowSliceBytes), "; send its rows in several");
  }
  const size_t sent_row_bytes = row_bytes - slice.rows().width() * sizeof(float) +
                                slice.rows().width() * ElementBytes(FromProto(slice.dtype()));
  if (slice.count() * sent_row_bytes > data_bytes) {
    return InvalidArgument("a frame's data ends inside its ", slice.count(), " rows of ",
                           Describe(table), "; send as many rows as ids");
  }
  return absl::OkStatus();
}

absl::Status StagedRows::CheckFloats(const v1::Tensor& table, const RowBatch& batch) const {
  const std::span<const float> floats = batch.floats();
  if (optim::SumOfSquares(floats) <= std::numeric_limits<float>::max()) return absl::OkStatus();
  const auto bad = std::ranges::find_if(
      floats, [&](float value) { return !std::isfinite(gradients_ ? value * value : value); });
  if (bad == floats.end()) return absl::OkStatus();
  return NonFinite(gradients_ ? "the gradient of " : "", "row ",
                   batch.ids()[(bad - floats.begin()) / batch.shape().width], " of ",
                   Describe(table), " has ", *bad,
                   std::isfinite(*bad) ? ", whose square overflows float32" : "",
                   gradients_ ? "; skip this batch, or lower the learning rate or the loss scale"
                              : "; write finite values");
}

absl::Status StagedRows::Add(uint32_t index, const v1::Tensor& table, const v1::Slice& slice,
                             Payload& data) {
  RETURN_IF_ERROR(CheckSlice(table, slice, data.size()));
  const RowBatch::Shape shape{index, slice.rows().form(), slice.rows().width(),
                              static_cast<uint32_t>(slice.count())};
  // An empty slice says only that the table has a gradient, and a client could send no end of them.
  const auto same = [&](const Staged& staged) { return staged.shape.table == index; };
  if (shape.count == 0 && std::ranges::any_of(batches_, same)) return absl::OkStatus();

  const RowBatch batch(workspace_.device, shape);
  data.Read(std::as_writable_bytes(batch.numbers()));
  ReadElements(data, FromProto(slice.dtype()), std::as_writable_bytes(batch.floats()));
  RETURN_IF_ERROR(CheckFloats(table, batch));

  bytes_ += shape.count * shape.row_bytes();
  // A bulk load leaves the memory to the table that it is about to fill.
  const bool modest = gradients_ || bytes_ <= workspace_.budget.limit() / 16;
  if (modest && workspace_.rows.TryGrowIntoSpare(memory_, shape.bytes())) {
    batches_.push_back({shape, batch});
    return absl::OkStatus();
  }
  batches_.push_back({shape, std::nullopt, file_bytes_});
  if (kept_.ok()) kept_ = Spill(batch);
  return absl::OkStatus();
}

absl::Status StagedRows::Spill(const RowBatch& batch) {
  if (!file_) {
    ASSIGN_OR_RETURN(file_, ScratchFile::Create(workspace_.scratch_dir));
  }
  const std::span<const std::byte> bytes = batch.buffer()->bytes();
  return file_->Write(std::exchange(file_bytes_, file_bytes_ + bytes.size()), bytes);
}

absl::StatusOr<RowBatch> StagedRows::Take(size_t index) {
  Staged& staged = batches_[index];
  if (std::optional<RowBatch> batch = std::exchange(staged.batch, std::nullopt)) {
    memory_.ShrinkTo(memory_.bytes() - staged.shape.bytes());
    return *std::move(batch);
  }
  const RowBatch batch(workspace_.device, staged.shape);
  RETURN_IF_ERROR(file_->Read(staged.file_offset, batch.buffer()->bytes()));
  return batch;
}

}  // namespace stepwell::server
