#include "server/partition/row_query.h"

#include <algorithm>
#include <deque>
#include <optional>

#include "absl/container/flat_hash_set.h"
#include "base/copy.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "proto/tensors.h"
#include "server/partition/fold_rows.h"
#include "server/partition/limits.h"
#include "server/tables/row_hash.h"
#include "server/tables/shortages.h"

namespace stepwell::server {
namespace {

// Each makes about a chunk of rows, and a follower's answer to them all has to fit in a message.
constexpr size_t kBatchesAskedAtOnce = 32;

class FoundRows final : public ChunkSource {
 public:
  absl::StatusOr<BufferRef> Next() override { return absl::InternalError("rows have no chunks"); }

  absl::StatusOr<BufferRef> NextRows() override {
    if (batches.empty()) return BufferRef();
    BufferRef rows = std::move(batches.front());
    batches.pop_front();
    return rows;
  }

  MemoryBudget::Reservation memory;
  std::deque<BufferRef> batches;
};

// Undoes SplitByShard for batch number `index`, whose ids these were.
absl::StatusOr<RowBatch> Interleave(const RowBatch& ids, const RowBatch::Shape& shape,
                                    const std::vector<std::vector<RowBatch>>& by_shard,
                                    size_t index, Device& device) {
  if (by_shard.size() == 1) return by_shard.front()[index];
  const RowBatch rows(device, shape);
  std::vector<size_t> taken(by_shard.size());
  for (size_t i = 0; i < ids.size(); ++i) {
    const size_t shard = ShardOfRow(ids.ids()[i], by_shard.size());
    const RowBatch* part = index < by_shard[shard].size() ? &by_shard[shard][index] : nullptr;
    if (part == nullptr || part->shape().row_bytes() != shape.row_bytes() ||
        part->shape().form != shape.form || taken[shard] == part->size()) {
      return StateLost("shard ", shard, " has other tables than the lead");
    }
    rows.CopyRow(i, *part, taken[shard]++);
  }
  return rows;
}

absl::Status NoMemoryFor(uint64_t bytes, const MemoryBudget& budget) {
  if (bytes <= kUncountedRowBytes || bytes < budget.limit() / 8) {
    return Unavailable("the server has no memory for this lookup just now");
  }
  return ShortOfMemory("this lookup takes ", FormatBytes(bytes), ", which is not free; ",
                       kRaiseMemoryLimit, ", or look up fewer rows at once");
}

absl::StatusOr<MemoryBudget::Reservation> ReserveAnswer(uint64_t bytes, Workspace& workspace) {
  if (auto memory = workspace.lookup_allowance.TryReserve(bytes)) return *std::move(memory);
  const bool small = bytes <= kUncountedRowBytes;
  MemoryBudget::Reservation memory(workspace.budget);
  if (small ? memory.TryGrowIntoSpare(bytes) : memory.TryGrow(bytes)) return memory;
  return NoMemoryFor(bytes, workspace.budget);
}

}  // namespace

absl::Status RowQuery::Add(const Slices& slices, Payload& data) {
  if (ids_ > 0 && !memory_.TryGrow(data.size())) {
    return NoMemoryFor(ids_ * sizeof(int64_t) + data.size(), *budget_);
  }
  for (const v1::Slice& slice : slices) {
    if (slice.rows().form() != v1::Rows::FORM_IDS ||
        slice.count() > data.size() / sizeof(int64_t)) {
      return InvalidArgument("a lookup in table ", Quoted(slice.name()),
                             " takes FORM_IDS, with as many ids in the data as its count");
    }
    RETURN_IF_ERROR(CheckName("table", slice.name(), kMaxTensorNameBytes));
    ids_ += slice.count();
    if (runs_.empty() || runs_.back().first != slice.name()) runs_.push_back({slice.name(), {}});
    if (ids_ > kMaxLookupIds || runs_.size() > kMaxTables) {
      return InvalidArgument("a lookup has at most ", kMaxLookupIds, " ids, and turns to another ",
                             "table at most ", kMaxTables, " times");
    }
    std::vector<int64_t>& ids = runs_.back().second;
    ids.resize(ids.size() + slice.count());
    data.Read(std::as_writable_bytes(std::span(ids).last(slice.count())));
  }
  if (data.size() == 0) return absl::OkStatus();
  return InvalidArgument("a frame has ", data.size(), " more bytes of data than it has ids");
}

absl::StatusOr<PinnedTensors> RowQuery::Answer(TensorListRef tensors, v1::Rows::Form form,
                                               size_t shards, Workspace& workspace, Ask ask) const {
  const auto shape_of = [&](uint32_t table, size_t count) {
    return RowBatch::Shape{table, form, WidthOf((*tensors)[table], form),
                           static_cast<uint32_t>(count)};
  };
  std::vector<uint32_t> tables;
  uint64_t bytes = 0;
  for (const auto& [name, ids] : runs_) {
    const std::optional<uint32_t> table = tensors->Find(name);
    if (!table || (*tensors)[*table].role() != v1::ROLE_TABLE) {
      return InvalidArgument("there is no table ", Quoted(name), "; check the name");
    }
    tables.push_back(*table);
    bytes += shape_of(*table, ids.size()).bytes();
  }
  auto found = std::make_unique<FoundRows>();
  ASSIGN_OR_RETURN(found->memory, ReserveAnswer(bytes, workspace));

  std::vector<RowBatch> asked;
  const auto flush = [&] {
    ASSIGN_OR_RETURN(const auto answers, ask(SplitByShard(asked, shards, workspace.device)));
    for (size_t index = 0; index < asked.size(); ++index) {
      const RowBatch::Shape shape = shape_of(asked[index].shape().table, asked[index].size());
      ASSIGN_OR_RETURN(const RowBatch rows,
                       Interleave(asked[index], shape, answers, index, workspace.device));
      found->batches.push_back(rows.buffer());
    }
    asked.clear();
    return absl::OkStatus();
  };
  for (size_t run = 0; run < runs_.size(); ++run) {
    for (std::span<const int64_t> ids = runs_[run].second; !ids.empty();) {
      const auto count = std::min<uint32_t>(ids.size(), shape_of(tables[run], 0).fitting());
      asked.emplace_back(workspace.device,
                         RowBatch::Shape{tables[run], v1::Rows::FORM_IDS, 0, count});
      CopyBlock(ids.first(count), asked.back().ids().data());
      ids = ids.subspan(count);
      if (asked.size() == kBatchesAskedAtOnce) RETURN_IF_ERROR(flush());
    }
  }
  if (!asked.empty()) RETURN_IF_ERROR(flush());
  return PinnedTensors{.list = std::move(tensors), .chunks = std::move(found), .with_rows = true};
}

}  // namespace stepwell::server
