#include "server/tables/row_batch.h"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "proto/row_hash.h"
#include "proto/tensors.h"
#include "tensor/chunks.h"

namespace stepwell::server {

static_assert(sizeof(RowBatch::Shape) == 16, "It is stored, and keeps the ids aligned.");

size_t RowBatch::Shape::row_bytes() const {
  return (HasSteps(form) ? 2 : 1) * sizeof(int64_t) + width * sizeof(float);
}

uint32_t RowBatch::Shape::fitting() const {
  return std::max<size_t>(1, kChunkElements * sizeof(float) / row_bytes());
}

RowBatch::RowBatch(BufferRef buffer, const Shape& shape)
    : buffer_(std::move(buffer)),
      shape_(shape),
      numbers_(buffer_->as<int64_t>().subspan(sizeof(Shape) / sizeof(int64_t),
                                              (HasSteps(shape.form) ? 2 : 1) * size())),
      floats_(reinterpret_cast<float*>(numbers_.data() + numbers_.size())) {}

RowBatch::RowBatch(Device& device, const Shape& shape)
    : RowBatch(device.Allocate(shape.bytes(), {.operation = "rows"}), shape) {
  std::memcpy(buffer_->bytes().data(), &shape, sizeof(shape));
}

absl::StatusOr<RowBatch> RowBatch::Parse(BufferRef buffer) {
  const auto malformed = [] { return StateLost("a batch of rows is malformed"); };
  if (buffer->size() < sizeof(Shape)) return malformed();
  const std::span<const uint32_t> words = buffer->as<uint32_t>();
  if (words[1] > v1::Rows::FORM_SIGHTINGS || words[2] > kChunkElements) return malformed();
  const Shape shape{words[0], static_cast<v1::Rows::Form>(words[1]), words[2], words[3]};
  if (shape.bytes() != buffer->size()) return malformed();
  return RowBatch(std::move(buffer), shape);
}

absl::StatusOr<std::vector<RowBatch>> RowBatch::Copy(
    Device& device, const google::protobuf::RepeatedPtrField<std::string>& fields) {
  std::vector<RowBatch> batches;
  for (const std::string& bytes : fields) {
    BufferRef buffer = device.Allocate(std::max<size_t>(bytes.size(), 1), {.operation = "rows"});
    std::memcpy(buffer->bytes().data(), bytes.data(), bytes.size());
    ASSIGN_OR_RETURN(RowBatch batch, Parse(std::move(buffer)));
    batches.push_back(std::move(batch));
  }
  return batches;
}

void RowBatch::CopyRow(size_t index, const RowBatch& source, size_t from) const {
  ids()[index] = source.ids()[from];
  if (!steps().empty()) steps()[index] = source.steps()[from];
  std::copy_n(source.row(from).data(), shape_.width, row(index).data());
}

std::span<float> RowBatchWriter::Append(int64_t id, int64_t step) {
  if (batches_.empty() || filled_ == shape_.count) {
    batches_.emplace_back(device_, shape_);
    filled_ = 0;
  }
  const RowBatch& batch = batches_.back();
  batch.ids()[filled_] = id;
  if (!batch.steps().empty()) batch.steps()[filled_] = step;
  return batch.row(filled_++);
}

void RowBatchWriter::Drain(std::vector<RowBatch>& out) {
  if (batches_.size() < 2) return;
  std::move(batches_.begin(), batches_.end() - 1, std::back_inserter(out));
  batches_.erase(batches_.begin(), batches_.end() - 1);
}

void RowBatchWriter::Finish(std::vector<RowBatch>& out) {
  if (!batches_.empty() && filled_ < shape_.count) {
    RowBatch::Shape shape = shape_;
    shape.count = filled_;
    const RowBatch last(device_, shape);
    for (size_t index = 0; index < filled_; ++index) last.CopyRow(index, batches_.back(), index);
    batches_.back() = last;
  }
  std::ranges::move(batches_, std::back_inserter(out));
  batches_.clear();
}

std::vector<std::vector<RowBatch>> SplitByShard(std::vector<RowBatch> batches, size_t shards,
                                                Device& device) {
  std::vector<std::vector<RowBatch>> by_shard(shards);
  if (shards == 1) {
    by_shard.front() = std::move(batches);
    return by_shard;
  }
  for (RowBatch& each : batches) {
    const RowBatch batch = std::move(each);  // So that the rows are never all there twice.
    std::vector<uint32_t> counts(shards);
    for (const int64_t id : batch.ids()) ++counts[ShardOfRow(id, shards)];
    for (size_t shard = 0; shard < shards; ++shard) {
      RowBatch::Shape shape = batch.shape();
      shape.count = std::exchange(counts[shard], 0);
      by_shard[shard].emplace_back(device, shape);
    }
    for (size_t i = 0; i < batch.size(); ++i) {
      const size_t shard = ShardOfRow(batch.ids()[i], shards);
      by_shard[shard].back().CopyRow(counts[shard]++, batch, i);
    }
  }
  return by_shard;
}

}  // namespace stepwell::server
