#include "server/partition/staged_rows.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "proto/read_elements.h"
#include "proto/row_hash.h"
#include "proto/tensors.h"
#include "server/optim/gradient_kernels.h"
#include "server/partition/limits.h"
#include "server/tables/bag_batch.h"
#include "server/tables/row_layout.h"

namespace stepwell::server {
namespace {

size_t ShardsOf(const v1::Tensor& table) { return std::max(table.cuts_size() - 1, 1); }

uint64_t SliceBytes(const v1::Slice& slice, size_t float_bytes, size_t id_bytes) {
  const v1::Rows& rows = slice.rows();
  const uint64_t floats = slice.count() * rows.width() * float_bytes;
  if (rows.form() != v1::Rows::FORM_BAGS) {
    return slice.count() * (HasSteps(rows.form()) ? 2 : 1) * sizeof(int64_t) + floats;
  }
  return slice.count() * sizeof(uint32_t) +
         rows.ids() * (id_bytes + (rows.weighted() ? sizeof(float) : 0)) + floats;
}

// The place of a value that is not finite, or for gradients whose square is not. Else their count.
size_t FindNonFinite(std::span<const float> floats, bool gradients) {
  if (optim::SumOfSquares(floats) <= std::numeric_limits<float>::max()) return floats.size();
  const auto bad = [&](float value) { return !std::isfinite(gradients ? value * value : value); };
  return std::ranges::find_if(floats, bad) - floats.begin();
}

absl::Status BadGradient(const std::string& what, const v1::Tensor& table, float value) {
  return NonFinite(what, " of ", Describe(table), " has ", value,
                   std::isfinite(value) ? ", whose square overflows float32" : "",
                   "; skip this batch, or lower the learning rate or the loss scale");
}

absl::Status CheckValues(const v1::Tensor& table, const RowBatch& batch) {
  const std::span<const float> floats = batch.floats();
  if (const size_t bad = FindNonFinite(floats, /*gradients=*/false); bad < floats.size()) {
    return NonFinite("row ", batch.ids()[bad / batch.shape().width], " of ", Describe(table),
                     " has ", floats[bad], "; write finite values");
  }
  if (table.table().dtype() == v1::DTYPE_F32 || batch.shape().form == v1::Rows::FORM_SIGHTINGS) {
    return absl::OkStatus();
  }
  const RowLayout layout(table, v1::Rows::FORM_RECORDS);
  for (size_t row = 0; row < batch.size(); ++row) {
    if (layout.CanHold(batch.row(row))) continue;
    return NonFinite("row ", batch.ids()[row], " of ", Describe(table), " has a value beyond the ",
                     "range of the table's dtype; write smaller values, or use another dtype");
  }
  return absl::OkStatus();
}

}  // namespace

uint64_t RowSliceBytes(const v1::Slice& slice) {
  if (!IsElementType(slice.dtype()) || slice.count() > UINT32_MAX ||
      slice.rows().width() > kMaxRecordWidth) {
    return UINT64_MAX;
  }
  return SliceBytes(slice, ElementBytes(FromProto(slice.dtype())),
                    slice.rows().narrow_ids() ? sizeof(uint32_t) : sizeof(int64_t));
}

absl::Status ReadBags(const std::string& table, const v1::Slice& slice, Payload& data,
                      std::span<uint32_t> ends, std::span<int64_t> ids) {
  data.Read(std::as_writable_bytes(ends));
  if (!AreSoundEnds(ends, ids.size())) {
    return InvalidArgument("the bags of table ", Quoted(table), " run backwards, or do not end ",
                           "with its ", ids.size(), " ids; check the offsets");
  }
  if (!slice.rows().narrow_ids()) {
    data.Read(std::as_writable_bytes(ids));
    return absl::OkStatus();
  }
  std::vector<uint32_t> narrow(ids.size());
  data.Read(std::as_writable_bytes(std::span(narrow)));
  std::ranges::copy(narrow, ids.begin());
  return absl::OkStatus();
}

absl::Status CheckOwnRows(const v1::Tensor& table, std::span<const int64_t> ids) {
  const size_t shards = ShardsOf(table);
  const auto foreign = [&](int64_t id) { return ShardOfRow(id, shards) != table.shard(); };
  const auto found = shards == 1 ? ids.end() : std::ranges::find_if(ids, foreign);
  if (found == ids.end()) return absl::OkStatus();
  return InvalidArgument("row ", *found, " of ", Describe(table), " is not on shard ",
                         table.shard(), "; send it to shard ", ShardOfRow(*found, shards));
}

absl::Status StagedRows::CheckSlice(const v1::Tensor& table, const v1::Slice& slice,
                                    size_t data_bytes) const {
  const v1::Rows::Form form = slice.rows().form();
  const bool pooled = form == v1::Rows::FORM_BAGS;
  if (!slice.has_rows() || !v1::Rows::Form_IsValid(form) ||
      (gradients_ ? form != v1::Rows::FORM_VALUES && !pooled : pooled) || !slice.floats().empty() ||
      !slice.ints().empty() || slice.offset() != 0) {
    return InvalidArgument(Describe(table), " takes ids with their ",
                           gradients_ ? "gradients" : "rows", ", as `rows` in a frame's data");
  }
  if (const uint32_t width = pooled ? DimOf(table) : WidthOf(table, form);
      slice.rows().width() != width) {
    return InvalidArgument(Describe(table), " has rows of width ", width, ", but ",
                           "those sent have width ", slice.rows().width());
  }
  if (!IsElementType(slice.dtype()) || slice.dtype() == v1::DTYPE_I64) {
    return InvalidArgument(Describe(table), " was sent with the wrong dtype; send its rows as ",
                           "float32, bfloat16, float16 or float64");
  }
  if (slice.count() > kMaxRowSliceBytes ||
      SliceBytes(slice, sizeof(float), sizeof(int64_t)) > kMaxRowSliceBytes) {
    return InvalidArgument("a slice of ", Describe(table), " is over ",
                           FormatBytes(kMaxRowSliceBytes), "; send its rows in several");
  }
  if (RowSliceBytes(slice) > data_bytes) {
    return InvalidArgument("a frame's data ends inside its ", slice.count(), " rows of ",
                           Describe(table), "; send as many rows as ids");
  }
  return absl::OkStatus();
}

absl::Status StagedRows::Add(uint32_t index, const v1::Tensor& table, const v1::Slice& slice,
                             Payload& data) {
  RETURN_IF_ERROR(CheckSlice(table, slice, data.size()));
  // An empty slice says only that the table has a gradient, and a client could send no end of them.
  if (RowSliceBytes(slice) == 0 && std::ranges::count(batches_, index, &Batch::table) > 0) {
    return absl::OkStatus();
  }
  if (slice.rows().form() == v1::Rows::FORM_BAGS) return AddBags(index, table, slice, data);

  RowBatch::Shape shape{index, slice.rows().form(), slice.rows().width()};
  // An id to delete is small, but its whole row may have to be brought into a cache.
  const uint64_t each = RowBatch::Shape{.width = RecordWidth(table)}.row_bytes();
  const uint64_t most = shape.width == 0 ? kMaxRowSliceBytes / each : slice.count();
  uint64_t left = slice.count();
  do {
    left -= shape.count = std::min(left, most);
    const RowBatch batch(workspace_.device, shape);
    data.Read(std::as_writable_bytes(batch.numbers()));
    ReadElements(data, FromProto(slice.dtype()), std::as_writable_bytes(batch.floats()));
    if (gradients_) return AddGradients(table, batch);
    RETURN_IF_ERROR(CheckValues(table, batch));
    Keep({.table = index,
          .ids = shape.count,
          .footprint = shape.width == 0 ? shape.count * each : shape.bytes()},
         batch.buffer());
  } while (left > 0);
  return absl::OkStatus();
}

absl::Status StagedRows::AddGradients(const v1::Tensor& table, const RowBatch& batch) {
  const std::span<const float> floats = batch.floats();
  if (const size_t bad = FindNonFinite(floats, /*gradients=*/true); bad < floats.size()) {
    return BadGradient(absl::StrCat("the gradient of row ", batch.ids()[bad / batch.shape().width]),
                       table, floats[bad]);
  }
  const absl::Status own = CheckOwnRows(table, batch.ids());
  if (table.shard() != 0) RETURN_IF_ERROR(own);
  const auto by_shard = SplitByShard({batch}, own.ok() ? 1 : ShardsOf(table), workspace_.device);
  for (uint32_t shard = 0; shard < by_shard.size(); ++shard) {
    const RowBatch& part = by_shard[shard].front();
    Keep({.table = part.shape().table, .ids = part.shape().count, .forward_to = shard},
         part.buffer());
  }
  return absl::OkStatus();
}

absl::Status StagedRows::AddBags(uint32_t index, const v1::Tensor& table, const v1::Slice& slice,
                                 Payload& data) {
  const v1::Rows& rows = slice.rows();
  const BagBatch bags(workspace_.device,
                      {{index, rows.form(), rows.width(), static_cast<uint32_t>(slice.count())},
                       rows.ids(),
                       rows.weighted() ? 1U : 0U});
  RETURN_IF_ERROR(ReadBags(table.name(), slice, data, bags.ends(), bags.ids()));
  RETURN_IF_ERROR(CheckOwnRows(table, bags.ids()));
  data.Read(std::as_writable_bytes(bags.weights()));
  ReadElements(data, FromProto(slice.dtype()), std::as_writable_bytes(bags.floats()));
  for (const auto& [what, floats] : {std::pair("the weight of an id", bags.weights()),
                                     std::pair("the gradient of a bag", bags.floats())}) {
    const size_t bad = FindNonFinite(floats, /*gradients=*/true);
    if (bad < floats.size()) return BadGradient(what, table, floats[bad]);
  }
  Keep({.table = index, .ids = rows.ids(), .pooled = true}, bags.buffer());
  return absl::OkStatus();
}

void StagedRows::AddForwarded(const RowBatch& batch) {
  Keep({.table = batch.shape().table, .ids = batch.shape().count}, batch.buffer());
}

void StagedRows::Keep(const Batch& batch, BufferRef buffer) {
  const size_t size = buffer->size();
  batches_.push_back(batch);
  bytes_ += size;
  footprint_ += batch.footprint;
  // A bulk load leaves the memory to the table that it is about to fill.
  const bool modest = gradients_ || bytes_ <= workspace_.budget.limit() / 16;
  if (modest && workspace_.rows.TryGrowIntoSpare(memory_, size)) {
    places_.push_back({std::move(buffer), 0, size});
    return;
  }
  places_.push_back({nullptr, file_bytes_, size});
  if (kept_.ok()) kept_ = Spill(*buffer);
}

absl::Status StagedRows::Spill(const Buffer& buffer) {
  if (!file_) {
    ASSIGN_OR_RETURN(file_, ScratchFile::Create(workspace_.scratch_dir));
  }
  return file_->Write(std::exchange(file_bytes_, file_bytes_ + buffer.size()), buffer.bytes());
}

absl::StatusOr<BufferRef> StagedRows::Take(size_t index) {
  Place& place = places_[index];
  if (place.buffer) {
    memory_.ShrinkTo(memory_.bytes() - place.size);
    return std::move(place.buffer);
  }
  RETURN_IF_ERROR(kept_);
  BufferRef buffer = workspace_.device.Allocate(place.size, {.operation = "rows"});
  RETURN_IF_ERROR(file_->Read(place.file_offset, buffer->bytes()));
  return buffer;
}

}  // namespace stepwell::server
