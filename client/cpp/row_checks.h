// Checks the rows that a user gives for a table. Each of these is InvalidArgument, naming the
// table, if they do not fit it. The results borrow the arguments, and have no index or name yet.

#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/row_frames.h"
#include "stepwell/tables.h"
#include "stepwell/tensors.h"
#include "stepwell/v1/tensor.pb.h"

namespace stepwell {
inline namespace client {

// `found` is what the model has under `name`, or null.
absl::Status CheckIsTable(const std::string& name, const v1::Tensor* found);

absl::StatusOr<RowSpan> RowsOfGradients(const v1::Tensor& table, const Rows& given);
// Rows that replace the table's, and so have no id twice.
absl::StatusOr<RowSpan> RowsToLoad(const v1::Tensor& table, std::span<const int64_t> ids,
                                   std::span<const float> values);
// Fills `joined` with each row's values and state. An id may repeat only with the same record, as
// GetRows gives it.
absl::StatusOr<RowSpan> RowsOfRecords(const v1::Tensor& table, const RowRecords& records,
                                      std::vector<float>& joined);

}  // namespace client
}  // namespace stepwell
