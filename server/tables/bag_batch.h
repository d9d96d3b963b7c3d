#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "server/tables/row_batch.h"

namespace stepwell::server {

// The gradients of some bags of one table, in one buffer: a Shape, and then the data of a slice in
// FORM_BAGS, with its ids first and as int64s. Copies share the buffer.
class BagBatch {
 public:
  struct Shape {
    RowBatch::Shape bags;
    uint32_t ids = 0;
    uint32_t weighted = 0;  // Or 1.

    size_t bytes() const;
  };

  // Its contents are uninitialized.
  BagBatch(Device& device, const Shape& shape);
  // Whether `buffer` claims to be one, and not a RowBatch.
  static bool IsIn(const Buffer& buffer);
  // StateLost if it is not sound.
  static absl::StatusOr<BagBatch> Parse(BufferRef buffer);

  const Shape& shape() const { return shape_; }
  const BufferRef& buffer() const { return buffer_; }

  std::span<int64_t> ids() const;
  std::span<uint32_t> ends() const;
  std::span<float> weights() const;  // Empty unless it is weighted.
  std::span<float> floats() const;

 private:
  BagBatch(BufferRef buffer, const Shape& shape) : buffer_(std::move(buffer)), shape_(shape) {}

  BufferRef buffer_;
  Shape shape_;
};

// Whether bags that end there divide that many ids among them.
bool AreSoundEnds(std::span<const uint32_t> ends, size_t ids);

}  // namespace stepwell::server
