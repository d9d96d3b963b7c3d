#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "stepwell/v1/tensor.pb.h"
#include "tensor/buffer.h"

namespace stepwell::server {

// In place of the step that last touched a row, if it takes no room.
inline constexpr int64_t kNeverTouched = -1;
// Arithmetic on steps cannot overflow up to this one.
inline constexpr int64_t kLatestStep = int64_t{1} << 62;

// Some rows of one table, in one buffer: a Shape, and then the data of a slice (see v1::Rows). Rows
// have this form in pushes, in lookups, in the log and between servers. Copies share the buffer.
class RowBatch {
 public:
  struct Shape {
    uint32_t table = 0;  // Its position in the model's list.
    v1::Rows::Form form = v1::Rows::FORM_VALUES;
    uint32_t width = 0;
    uint32_t count = 0;

    size_t row_bytes() const;
    size_t bytes() const { return sizeof(Shape) + count * row_bytes(); }
    // As many rows as make a batch about the size of a chunk.
    uint32_t fitting() const;
  };

  // Its rows are uninitialized.
  RowBatch(Device& device, const Shape& shape);
  // StateLost if `buffer` is not a batch.
  static absl::StatusOr<RowBatch> Parse(BufferRef buffer);
  // As above, for each of a message's fields.
  static absl::StatusOr<std::vector<RowBatch>> Copy(
      Device& device, const google::protobuf::RepeatedPtrField<std::string>& fields);

  const Shape& shape() const { return shape_; }
  size_t size() const { return shape_.count; }
  const BufferRef& buffer() const { return buffer_; }

  std::span<int64_t> ids() const { return numbers().first(size()); }
  // Empty in a form that has none.
  std::span<int64_t> steps() const { return numbers().subspan(size()); }
  // The ids, followed by the steps.
  std::span<int64_t> numbers() const { return numbers_; }
  std::span<float> floats() const { return {floats_, size() * shape_.width}; }
  std::span<float> row(size_t index) const {
    return {floats_ + index * shape_.width, shape_.width};
  }

  // Makes row `index` a copy of row `from` of a batch with the same form and width.
  void CopyRow(size_t index, const RowBatch& source, size_t from) const;

 private:
  RowBatch(BufferRef buffer, const Shape& shape);

  BufferRef buffer_;
  Shape shape_;
  std::span<int64_t> numbers_;
  float* floats_;
};

// Makes batches of rows whose number is not known in advance.
class RowBatchWriter {
 public:
  // The count in `shape` is ignored.
  RowBatchWriter(Device& device, RowBatch::Shape shape) : device_(device), shape_(shape) {
    shape_.count = shape_.fitting();
  }

  // Returns the row's floats, for the caller to fill. They stay where they are until Finish.
  std::span<float> Append(int64_t id, int64_t step = kNeverTouched);

  uint64_t bytes() const { return batches_.size() * shape_.bytes(); }

  // Moves the batches that are full to `out`.
  void Drain(std::vector<RowBatch>& out);
  // Moves all the rows to `out`, and starts again.
  void Finish(std::vector<RowBatch>& out);

 private:
  Device& device_;
  RowBatch::Shape shape_;
  std::vector<RowBatch> batches_;
  size_t filled_ = 0;  // Of the last.
};

// Divides the rows among the shards that hold them, keeping their order. Every shard gets one batch
// for each of `batches`.
std::vector<std::vector<RowBatch>> SplitByShard(std::vector<RowBatch> batches, size_t shards,
                                                Device& device);

}  // namespace stepwell::server
