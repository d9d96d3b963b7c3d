#include "server/tables/row_gather.h"

#include <algorithm>
#include <vector>

#include "base/copy.h"
#include "base/status_macros.h"
#include "server/optim/gradient_kernels.h"

namespace stepwell::server {
namespace {

constexpr size_t kRowsAhead = 12;
constexpr size_t kIdsAtOnce = 2048;

// Reads the rows of some ids, in order.
class Cursor {
 public:
  static absl::StatusOr<Cursor> At(const TableRows& table, std::span<const int64_t> ids,
                                   size_t width, const RowView& view) {
    Cursor cursor(table, ids, view.selection.now);
    ASSIGN_OR_RETURN(cursor.located_, table.rows.Locate(ids, view.counted));
    for (size_t i = 0; view.old != nullptr && i < ids.size(); ++i) {
      if (const Record* old = view.old->Find(ids[i])) cursor.located_.records[i] = old;
    }
    cursor.bytes_ = sizeof(Record) + (width == table.dim ? table.layout.columns().front().bytes()
                                                         : table.layout.bytes());
    return cursor;
  }

  const Record* record(size_t index) const { return located_.records[index]; }

  // Null unless the row is live.
  const Record* Live(size_t index) const {
    if (index + kRowsAhead < ids_.size() && record(index + kRowsAhead) != nullptr) {
      record(index + kRowsAhead)->Prefetch(bytes_);
    }
    return record(index) != nullptr && lifetime_.Keeps(*record(index)) ? record(index) : nullptr;
  }

  // Returns the step that last touched the row.
  int64_t Read(size_t index, std::span<float> floats) const {
    const Record* const live = Live(index);
    if (live == nullptr) {
      table_.FillInitial(ids_[index], floats);
      return kNeverTouched;
    }
    table_.layout.Read(live->columns(), floats);
    return live->touched;
  }

  // A row's values: where they lie if that is as float32, and otherwise in `scratch`.
  std::span<const float> Values(size_t index, std::span<float> scratch) const {
    const Record* const live = table_.layout.narrow() ? nullptr : Live(index);
    if (live != nullptr) return {reinterpret_cast<const float*>(live->columns()), scratch.size()};
    Read(index, scratch);
    return scratch;
  }

 private:
  Cursor(const TableRows& table, std::span<const int64_t> ids, const Lifetime& lifetime)
      : table_(table), ids_(ids), lifetime_(lifetime) {}

  const TableRows& table_;
  std::span<const int64_t> ids_;
  Lifetime lifetime_;
  RowMap::Located located_;
  size_t bytes_ = 0;  // That it reads of each record.
};

// The places among `ids` of the rows that may have changed.
absl::StatusOr<std::vector<uint32_t>> FindChanged(const TableRows& table,
                                                  std::span<const int64_t> ids,
                                                  const Cursor& cursor, const RowSelection& rows) {
  std::vector<uint32_t> changed;
  std::vector<uint32_t> absent;
  std::vector<int64_t> absent_ids;
  for (uint32_t place = 0; place < ids.size(); ++place) {
    const Record* const record = cursor.record(place);
    if (record == nullptr || !record->exists()) {
      absent.push_back(place);
      absent_ids.push_back(ids[place]);
    } else if (rows.HasChanged(*record) || rows.HasLeft(*record)) {
      changed.push_back(place);
    }
  }
  ASSIGN_OR_RETURN(const auto departed, table.departed.Locate(absent_ids, /*counted=*/false));
  for (size_t i = 0; i < absent.size(); ++i) {
    const Record* const head = departed.records[i];
    if (head != nullptr && rows.HasLeft(*head)) changed.push_back(absent[i]);
  }
  std::ranges::sort(changed);
  return changed;
}

absl::StatusOr<RowBatch> SumBags(const TableRows& table, const RowRequest& request,
                                 const RowView& view) {
  const RowBatch sums(table.space.device, {table.index, v1::Rows::FORM_VALUES, table.dim,
                                           static_cast<uint32_t>(request.ends.size())});
  std::ranges::fill(sums.ids(), 0);
  std::ranges::fill(sums.floats(), 0);
  std::vector<float> scratch(table.dim);
  size_t bag = 0;
  for (size_t first = request.start; first < request.ends.back(); first += kIdsAtOnce) {
    const auto ids = request.ids.subspan(first, std::min(kIdsAtOnce, request.ends.back() - first));
    ASSIGN_OR_RETURN(const Cursor cursor, Cursor::At(table, ids, table.dim, view));
    for (size_t i = 0; i < ids.size(); ++i) {
      while (first + i == request.ends[bag]) ++bag;
      optim::AddScaled(sums.row(bag), cursor.Values(i, scratch), 1);
    }
  }
  return sums;
}

}  // namespace

std::unique_ptr<OldRows> OldRows::Copy(const TableRows& table,
                                       std::span<const std::span<const uint32_t>> slots) {
  const RowPages& from = table.rows.pages();
  size_t count = 0;
  for (const std::span<const uint32_t> some : slots) count += some.size();
  std::unique_ptr<OldRows> old(new OldRows(table.space.budget, from.record_bytes()));
  if (!table.space.TryGrowIntoSpare(old->memory_, table.rows.MemoryFor(count))) return nullptr;
  old->slots_.reserve(count);
  for (const std::span<const uint32_t> some : slots) {
    for (size_t i = 0; i < some.size(); ++i) {
      if (i + kRowsAhead < some.size() && some[i + kRowsAhead] != RowMap::kNoSlot) {
        from[some[i + kRowsAhead]].Prefetch(from.record_bytes());
      }
      const auto next = static_cast<uint32_t>(old->slots_.size());
      if (some[i] == RowMap::kNoSlot || !old->slots_.emplace(from[some[i]].id, next).second)
        continue;
      if (next == old->pages_.size()) old->pages_.AddPage(table.space.device);
      CopyBlock(from.bytes(some[i]), old->pages_.bytes(next).data());
    }
  }
  return old;
}

const Record* OldRows::Find(int64_t id) const {
  const auto found = slots_.find(id);
  return found == slots_.end() ? nullptr : &pages_[found->second];
}

absl::StatusOr<RowBatch> Gather(const TableRows& table, const RowRequest& request,
                                v1::Rows::Form form, const RowView& view) {
  if (!request.ends.empty()) return SumBags(table, request, view);
  const std::span<const int64_t> ids = request.ids;
  const uint32_t width =
      table.dim + (form == v1::Rows::FORM_RECORDS ? table.initial_state.size() : 0);
  ASSIGN_OR_RETURN(const Cursor cursor, Cursor::At(table, ids, width, view));
  const bool all = view.selection.since == kNoStep;
  std::vector<uint32_t> changed;
  if (!all) {
    ASSIGN_OR_RETURN(changed, FindChanged(table, ids, cursor, view.selection));
  }
  const auto count = static_cast<uint32_t>(all ? ids.size() : changed.size());
  const RowBatch found(table.space.device, {table.index, form, width, count});
  for (size_t i = 0; i < count; ++i) {
    const size_t place = all ? i : changed[i];
    found.ids()[i] = ids[place];
    const int64_t touched = cursor.Read(place, found.row(i));
    if (!found.steps().empty()) found.steps()[i] = touched;
  }
  return found;
}

}  // namespace stepwell::server
