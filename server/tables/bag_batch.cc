#include "server/tables/bag_batch.h"

#include <algorithm>
#include <cstring>

#include "base/errors.h"
#include "tensor/chunks.h"

namespace stepwell::server {

static_assert(sizeof(BagBatch::Shape) == 24, "It is stored, and keeps the ids aligned.");

size_t BagBatch::Shape::bytes() const {
  return sizeof(Shape) + size_t{ids} * (sizeof(int64_t) + weighted * sizeof(float)) +
         size_t{bags.count} * (sizeof(uint32_t) + bags.width * sizeof(float));
}

BagBatch::BagBatch(Device& device, const Shape& shape)
    : BagBatch(device.Allocate(shape.bytes(), {.operation = "rows"}), shape) {
  std::memcpy(buffer_->bytes().data(), &shape, sizeof(shape));
}

bool BagBatch::IsIn(const Buffer& buffer) {
  return buffer.size() >= sizeof(Shape) && buffer.as<uint32_t>()[1] == v1::Rows::FORM_BAGS;
}

absl::StatusOr<BagBatch> BagBatch::Parse(BufferRef buffer) {
  const auto malformed = [] { return StateLost("a batch of bags is malformed"); };
  if (!IsIn(*buffer)) return malformed();
  const std::span<const uint32_t> words = buffer->as<uint32_t>();
  const Shape shape{{words[0], v1::Rows::FORM_BAGS, words[2], words[3]}, words[4], words[5]};
  if (shape.bags.width > kChunkElements || shape.weighted > 1 || shape.bytes() != buffer->size()) {
    return malformed();
  }
  BagBatch batch(std::move(buffer), shape);
  if (!AreSoundEnds(batch.ends(), shape.ids)) return malformed();
  return batch;
}

std::span<int64_t> BagBatch::ids() const {
  return buffer_->as<int64_t>().subspan(sizeof(Shape) / sizeof(int64_t), shape_.ids);
}

std::span<uint32_t> BagBatch::ends() const {
  const size_t first = (sizeof(Shape) + ids().size_bytes()) / sizeof(uint32_t);
  return buffer_->as<uint32_t>().subspan(first, shape_.bags.count);
}

std::span<float> BagBatch::weights() const {
  const size_t count = size_t{shape_.weighted} * shape_.ids;
  return buffer_->as<float>().last(count + floats().size()).first(count);
}

std::span<float> BagBatch::floats() const {
  return buffer_->as<float>().last(size_t{shape_.bags.count} * shape_.bags.width);
}

bool AreSoundEnds(std::span<const uint32_t> ends, size_t ids) {
  return std::ranges::is_sorted(ends) && (ends.empty() ? 0 : ends.back()) == ids;
}

}  // namespace stepwell::server
