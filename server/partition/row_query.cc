#include "server/partition/row_query.h"

#include <algorithm>
#include <deque>
#include <optional>

#include "base/errors.h"
#include "base/status_macros.h"
#include "proto/tensors.h"
#include "server/partition/limits.h"
#include "server/tables/shortages.h"

namespace stepwell::server {
namespace {

// A request of bags has about this many ids at most, so that threads can share the work.
constexpr size_t kPooledIdsAtOnce = 16384;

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

// Cuts the ids, or else the bags, into requests of up to `rows` each.
void Cut(const RowRequest& all, size_t rows, std::vector<RowRequest>& requests) {
  for (size_t first = 0; all.ends.empty() && first < all.ids.size(); first += rows) {
    requests.push_back({all.table, all.ids.subspan(first, std::min(rows, all.ids.size() - first))});
  }
  uint32_t start = 0;
  for (std::span<const uint32_t> rest = all.ends; !rest.empty();) {
    const size_t light = std::ranges::upper_bound(rest, start + kPooledIdsAtOnce) - rest.begin();
    const auto ends = rest.first(std::clamp<size_t>(light, 1, rows));
    requests.push_back({all.table, all.ids, ends, std::exchange(start, ends.back())});
    rest = rest.subspan(ends.size());
  }
}

}  // namespace

PinnedTensors ResolvedQuery::Answer(std::span<const RowBatch> found) && {
  auto rows = std::make_unique<FoundRows>();
  rows->memory = std::move(memory);
  for (const RowBatch& batch : found) {
    if (batch.size() > 0) rows->batches.push_back(batch.buffer());
  }
  return {.list = std::move(tensors), .chunks = std::move(rows), .with_rows = true};
}

absl::Status RowQuery::Add(const Slices& slices, Payload& data) {
  // Ids may come in half of their size.
  if (ids_ + bags_ > 0 && !memory_.TryGrow(2 * data.size())) {
    return NoMemoryFor(ids_ * sizeof(int64_t) + 2 * data.size(), *budget_);
  }
  for (const v1::Slice& slice : slices) RETURN_IF_ERROR(AddSlice(slice, data));
  if (data.size() == 0) return absl::OkStatus();
  return InvalidArgument("a frame has ", data.size(), " more bytes of data than it has ids");
}

absl::Status RowQuery::AddSlice(const v1::Slice& slice, Payload& data) {
  const v1::Rows& rows = slice.rows();
  const bool pooled = rows.form() == v1::Rows::FORM_BAGS;
  if ((!pooled && rows.form() != v1::Rows::FORM_IDS) || rows.width() != 0 || rows.weighted() ||
      RowSliceBytes(slice) > data.size()) {
    return InvalidArgument(
        "a lookup in table ", Quoted(slice.name()),
        " takes FORM_IDS or FORM_BAGS, with as many ids in the data as its count");
  }
  RETURN_IF_ERROR(CheckName("table", slice.name(), kMaxTensorNameBytes));
  const size_t count = pooled ? rows.ids() : slice.count();
  ids_ += count;
  bags_ += pooled ? slice.count() : 0;
  if (runs_.empty() || runs_.back().table != slice.name() || runs_.back().pooled != pooled) {
    runs_.push_back({slice.name(), pooled});
  }
  if (std::max(ids_, bags_) > kMaxLookupIds || runs_.size() > kMaxTables) {
    return InvalidArgument("a lookup has at most ", kMaxLookupIds, " ids, and turns to another ",
                           "table at most ", kMaxTables, " times");
  }
  Run& run = runs_.back();
  const size_t start = run.ids.size();
  run.ids.resize(start + count);
  const std::span<int64_t> ids = std::span(run.ids).subspan(start);
  if (!pooled) {
    data.Read(std::as_writable_bytes(ids));
    return absl::OkStatus();
  }
  run.ends.resize(run.ends.size() + slice.count());
  const std::span<uint32_t> ends = std::span(run.ends).last(slice.count());
  RETURN_IF_ERROR(ReadBags(slice.name(), slice, data, ends, ids));
  for (uint32_t& end : ends) end += start;
  return absl::OkStatus();
}

absl::StatusOr<ResolvedQuery> RowQuery::Resolve(TensorListRef tensors,
                                                const v1::LookupRequest& request,
                                                Workspace& workspace) const {
  ResolvedQuery query{std::move(tensors), FormOfLookUp(request.records())};
  uint64_t bytes = 0;
  for (const Run& run : runs_) {
    ASSIGN_OR_RETURN(const uint32_t index, FindTable(*query.tensors, run.table));
    const v1::Tensor& table = (*query.tensors)[index];
    if (run.pooled && (!table.cuts().empty() || request.records() || request.has_held())) {
      return InvalidArgument("bags of ", Describe(table), " are summed only by a server that is ",
                             "alone, and without `records` or `held`; look up their rows");
    }
    if (request.direct()) RETURN_IF_ERROR(CheckOwnRows(table, run.ids));
    const RowRequest all{index, run.ids, run.ends};
    const RowBatch::Shape shape{index, query.form, WidthOf(table, query.form),
                                static_cast<uint32_t>(all.rows())};
    bytes += shape.bytes();
    Cut(all, shape.fitting(), query.requests);
  }
  ASSIGN_OR_RETURN(query.memory, ReserveAnswer(bytes, workspace));
  return query;
}

absl::StatusOr<uint32_t> FindTable(const TensorList& tensors, const std::string& name) {
  const std::optional<uint32_t> table = tensors.Find(name);
  if (table && tensors[*table].role() == v1::ROLE_TABLE) return *table;
  return InvalidArgument("there is no table ", Quoted(name), "; check the name");
}

}  // namespace stepwell::server
