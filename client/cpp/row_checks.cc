#include "client/cpp/row_checks.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"

namespace stepwell {
inline namespace client {
namespace {

absl::Status CheckRowCount(const std::string& table, size_t ids, size_t width, size_t given,
                           const std::string& what) {
  if (given == ids * width) return absl::OkStatus();
  return InvalidArgument("table ", Quoted(table), " was sent ", ids, " ids and ", given, " ", what,
                         "; send ", width, " for each id");
}

// Refuses an id that comes twice, unless it has steps and both its records are the same.
absl::Status CheckOneRowForEachId(const std::string& table, const RowSpan& rows) {
  absl::flat_hash_map<int64_t, size_t> places(rows.ids.size());
  for (size_t at = 0; at < rows.ids.size(); ++at) {
    const size_t first = places.emplace(rows.ids[at], at).first->second;
    if (first == at || (!rows.steps.empty() && rows.steps[first] == rows.steps[at] &&
                        std::ranges::equal(rows.FloatsOf(first), rows.FloatsOf(at)))) {
      continue;
    }
    return InvalidArgument("table ", Quoted(table), " was given the id ", rows.ids[at],
                           " twice; give one row for each id");
  }
  return absl::OkStatus();
}

absl::StatusOr<RowSpan> RowsOfValues(const v1::Tensor& table, std::span<const int64_t> ids,
                                     std::span<const float> values) {
  RETURN_IF_ERROR(CheckRowCount(table.name(), ids.size(), DimOf(table), values.size(), "values"));
  return RowSpan{.width = DimOf(table), .ids = ids, .floats = values};
}

absl::Status CheckOffsets(const v1::Tensor& table, std::span<const int64_t> offsets, size_t ids) {
  const char* const remedy = "; give where each bag starts among the ids";
  if (offsets.front() != 0) {
    return InvalidArgument(Describe(table), " was sent offsets that start at ", offsets.front(),
                           " and not at 0", remedy);
  }
  if (const auto fall = std::ranges::is_sorted_until(offsets); fall != offsets.end()) {
    return InvalidArgument(Describe(table), " was sent offsets that run backwards, from ",
                           *(fall - 1), " to ", *fall, remedy);
  }
  if (std::cmp_less_equal(offsets.back(), ids)) return absl::OkStatus();
  return InvalidArgument(Describe(table), " was sent offsets up to ", offsets.back(), " and only ",
                         ids, " ids", remedy);
}

}  // namespace

absl::Status CheckIsTable(const std::string& name, const v1::Tensor* found) {
  if (found == nullptr) {
    return InvalidArgument("the model has no table ", Quoted(name),
                           "; check the name, or add the table first");
  }
  if (IsTableSpec(*found)) return absl::OkStatus();
  return InvalidArgument(Describe(*found), " is not a table, and has no rows");
}

absl::StatusOr<RowSpan> RowsOfGradients(const v1::Tensor& table, const Rows& given) {
  const auto& [ids, grads, offsets, weights] = given;
  if (offsets.empty()) {
    if (weights.empty()) return RowsOfValues(table, ids, grads);
    return InvalidArgument(Describe(table), " was sent weights and no offsets; give both, or ",
                           "multiply the gradients yourself");
  }
  RETURN_IF_ERROR(CheckOffsets(table, offsets, ids.size()));
  if (!weights.empty()) {
    RETURN_IF_ERROR(CheckRowCount(table.name(), ids.size(), 1, weights.size(), "weights"));
  }
  if (grads.size() != offsets.size() * DimOf(table)) {
    return InvalidArgument(Describe(table), " was sent ", offsets.size(), " bags and ",
                           grads.size(), " values; send ", DimOf(table), " for each bag");
  }
  return RowSpan{.form = v1::Rows::FORM_BAGS,
                 .width = DimOf(table),
                 .ids = ids,
                 .floats = grads,
                 .offsets = offsets,
                 .weights = weights};
}

absl::StatusOr<RowSpan> RowsToLoad(const v1::Tensor& table, std::span<const int64_t> ids,
                                   std::span<const float> values) {
  ASSIGN_OR_RETURN(const RowSpan rows, RowsOfValues(table, ids, values));
  RETURN_IF_ERROR(CheckOneRowForEachId(table.name(), rows));
  return rows;
}

absl::StatusOr<RowSpan> RowsOfRecords(const v1::Tensor& table, const RowRecords& records,
                                      std::vector<float>& joined) {
  const std::string& name = table.name();
  ASSIGN_OR_RETURN(RowSpan rows, RowsOfValues(table, records.ids, records.values));
  const size_t count = records.ids.size();
  RETURN_IF_ERROR(CheckRowCount(name, count, 1, records.steps.size(), "steps"));

  std::vector<std::pair<const float*, size_t>> columns = {{records.values.data(), rows.width}};
  for (const v1::Table::Slot& slot : table.table().slots()) {
    const auto state = records.state.find(slot.name());
    if (state == records.state.end()) {
      return InvalidArgument("table ", Quoted(name), " has the state ", Quoted(slot.name()),
                             ", and the records lack it");
    }
    RETURN_IF_ERROR(CheckRowCount(name, count, slot.width(), state->second.size(),
                                  "values of " + Quoted(slot.name())));
    columns.emplace_back(state->second.data(), slot.width());
  }
  if (records.state.size() >= columns.size()) {
    return InvalidArgument("the records have state that table ", Quoted(name), " does not");
  }

  rows.width = RecordWidth(table);
  joined.clear();
  joined.reserve(count * rows.width);
  for (size_t row = 0; row < count; ++row) {
    for (const auto& [floats, width] : columns) {
      joined.insert(joined.end(), floats + row * width, floats + (row + 1) * width);
    }
  }
  rows.form = v1::Rows::FORM_RECORDS;
  rows.steps = records.steps;
  rows.floats = joined;
  RETURN_IF_ERROR(CheckOneRowForEachId(name, rows));
  return rows;
}

}  // namespace client
}  // namespace stepwell
