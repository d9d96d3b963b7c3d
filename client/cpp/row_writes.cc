#include "client/cpp/row_writes.h"

#include <algorithm>
#include <memory>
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
                        std::ranges::equal(rows.Part(first, 1).floats, rows.Part(at, 1).floats))) {
      continue;
    }
    return InvalidArgument("table ", Quoted(table), " was given the id ", rows.ids[at],
                           " twice; give one row for each id");
  }
  return absl::OkStatus();
}

absl::Status TryWriteRows(Call& call, const v1::Session& session, const RowSpan& rows,
                          absl::Time deadline) {
  v1::WriteRowsRequest frame;
  *frame.mutable_session() = session;
  RETURN_IF_ERROR(WriteRowFrames(rows, frame, call, deadline));
  v1::WriteRowsResponse response;
  return Conclude(call, frame, response, deadline);
}

}  // namespace

absl::StatusOr<RowSpan> RowsOfIds(const Replica& replica, const std::string& table,
                                  std::span<const int64_t> ids) {
  ASSIGN_OR_RETURN(const uint32_t index, replica.FindTable(table));
  return RowSpan{.index = index, .form = v1::Rows::FORM_IDS, .ids = ids};
}

absl::StatusOr<RowSpan> RowsOfValues(const Replica& replica, const std::string& table,
                                     std::span<const int64_t> ids, std::span<const float> values) {
  ASSIGN_OR_RETURN(const uint32_t index, replica.FindTable(table));
  const uint32_t dim = DimOf(replica.tensor(index));
  RETURN_IF_ERROR(CheckRowCount(table, ids.size(), dim, values.size(), "values"));
  return RowSpan{.index = index, .width = dim, .ids = ids, .floats = values};
}

absl::StatusOr<RowSpan> RowsToLoad(const Replica& replica, const std::string& table,
                                   std::span<const int64_t> ids, std::span<const float> values) {
  ASSIGN_OR_RETURN(const RowSpan rows, RowsOfValues(replica, table, ids, values));
  RETURN_IF_ERROR(CheckOneRowForEachId(table, rows));
  return rows;
}

absl::StatusOr<RowSpan> RowsOfRecords(const Replica& replica, const std::string& table,
                                      const RowRecords& records, std::vector<float>& joined) {
  ASSIGN_OR_RETURN(RowSpan rows, RowsOfValues(replica, table, records.ids, records.values));
  const size_t count = records.ids.size();
  RETURN_IF_ERROR(CheckRowCount(table, count, 1, records.steps.size(), "steps"));

  const v1::Tensor& spec = replica.tensor(rows.index);
  std::vector<std::pair<const float*, size_t>> columns = {{records.values.data(), rows.width}};
  for (const v1::Table::Slot& slot : spec.table().slots()) {
    const auto state = records.state.find(slot.name());
    if (state == records.state.end()) {
      return InvalidArgument("table ", Quoted(table), " has the state ", Quoted(slot.name()),
                             ", and the records lack it");
    }
    RETURN_IF_ERROR(CheckRowCount(table, count, slot.width(), state->second.size(),
                                  "values of " + Quoted(slot.name())));
    columns.emplace_back(state->second.data(), slot.width());
  }
  if (records.state.size() >= columns.size()) {
    return InvalidArgument("the records have state that table ", Quoted(table), " does not");
  }

  rows.width = RecordWidth(spec);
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
  RETURN_IF_ERROR(CheckOneRowForEachId(table, rows));
  return rows;
}

absl::Status SendRows(const Connection& connection, const v1::Session& session, const RowSpan& rows,
                      Wait& wait) {
  if (rows.ids.empty()) return absl::OkStatus();
  return connection.Retry(wait, [&] {
    return TryWriteRows(*connection.Start("WriteRows"), session, rows, wait.deadline);
  });
}

}  // namespace client
}  // namespace stepwell
