// A table in a file: ordinary tensors with a row for each id, which docs/files.md lists.

#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "formats/models/contents.h"
#include "stepwell/v1/tensor.pb.h"

namespace stepwell::storage {

// Tensors with the same number of rows.
struct ColumnSet {
  bool has_steps() const { return integers.size() > 1; }
  // Whether it is one tensor with no ids beside it, whose rows count from 0.
  bool is_dense() const { return integers.empty() && !floats.empty(); }
  uint64_t rows() const { return floats.empty() ? 0 : floats.front().shape.front(); }
  // The floats of one row, over all of `floats`.
  uint64_t width() const;

  // The ids, and then perhaps the steps that last touched them.
  std::vector<FileTensor> integers;
  std::vector<FileTensor> floats;
};

struct TableColumns {
  std::vector<FileTensor> All() const;

  // The table's position in its manifest.
  uint32_t index = 0;
  // The values, and then any slots of optimizer state.
  ColumnSet rows;
  // The counts of rows that are not yet admitted. Empty if there can be none.
  ColumnSet sightings;
  // In an export of what has changed: the ids that have gone.
  std::optional<FileTensor> deleted;
};

// How many elements each row of a column has.
inline uint64_t ColumnWidth(const FileTensor& column) {
  return column.shape.size() > 1 ? column.shape[1] : 1;
}

// The columns of `table`, whose shape is [0, dim], with or without its optimizer state. They have
// no rows or source yet. Without state, a table that stands for a tensor is dense, and has that
// tensor's shape.
TableColumns ColumnsOf(const v1::Tensor& table, uint32_t index, bool with_state, DType float_type);

// The same for the columns that only some tables have. A table whose `admit_after` has been lowered
// to 1 may still have sightings.
ColumnSet SightingColumnsOf(const std::string& table);
FileTensor DeletedColumnOf(const std::string& table);

// Takes a table's columns out of `tensors`. DataLoss, naming the table, if they do not fit it or
// one another.
absl::StatusOr<TableColumns> TakeColumns(const v1::Tensor& table, uint32_t index, bool with_deleted,
                                         std::vector<FileTensor>& tensors);

// Rows in memory, laid out as a ColumnSet's are in a frame.
struct ColumnRows {
  std::vector<int64_t> ids;
  std::vector<int64_t> steps;
  std::vector<float> floats;
};

// Replaces `out` with `count` rows from number `first`. Blocks.
absl::Status ReadColumns(const ColumnSet& columns, uint64_t first, size_t count, ColumnRows& out);

}  // namespace stepwell::storage
