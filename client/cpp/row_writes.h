// Changes to rows outside any step, and the checks that they share with pushes.

#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/connection.h"
#include "client/cpp/replica.h"
#include "client/cpp/row_frames.h"
#include "stepwell/tables.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell {
inline namespace client {

// Each of these is InvalidArgument, naming the table, if the rows do not fit it.
absl::StatusOr<RowSpan> RowsOfIds(const Replica& replica, const std::string& table,
                                  std::span<const int64_t> ids);
absl::StatusOr<RowSpan> RowsOfValues(const Replica& replica, const std::string& table,
                                     std::span<const int64_t> ids, std::span<const float> values);
// As RowsOfValues, for rows that replace the table's, and so have no id twice.
absl::StatusOr<RowSpan> RowsToLoad(const Replica& replica, const std::string& table,
                                   std::span<const int64_t> ids, std::span<const float> values);
// The result borrows `joined`, which is filled with each row's values and state. An id may repeat
// only with the same record, as GetRows gives it.
absl::StatusOr<RowSpan> RowsOfRecords(const Replica& replica, const std::string& table,
                                      const RowRecords& records, std::vector<float>& joined);

// Makes a WriteRows call, with retries.
absl::Status SendRows(const Connection& connection, const v1::Session& session, const RowSpan& rows,
                      Wait& wait);

}  // namespace client
}  // namespace stepwell
