#include "formats/models/table_columns.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "absl/strings/str_join.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"

namespace stepwell::storage {
namespace {

// Beyond any server's limit, and low enough that one row always fits in memory.
constexpr uint64_t kWidestFileRow = uint64_t{1} << 20;

FileTensor NewColumn(std::string name, std::vector<uint64_t> shape, DType dtype) {
  const ElementType type = ElementTypeOf(dtype);
  return {.name = std::move(name), .shape = std::move(shape), .type = type, .source_type = type};
}

bool IsPossibleTable(const v1::Tensor& table) {
  if (table.shape_size() != 2 || table.shape(0) != 0) return false;
  const uint64_t dim = table.shape(1);
  uint64_t width = dim;
  for (const v1::Table::Slot& slot : table.table().slots()) {
    if (slot.width() != dim && slot.width() != 1) return false;
    width += slot.width();
  }
  return dim > 0 && dim <= kWidestFileRow && width <= kWidestFileRow;
}

// Replaces `column` with the tensor of its name, which must have `rows` rows.
absl::Status TakeColumn(FileTensor& column, uint64_t rows, std::vector<FileTensor>& tensors) {
  const auto found = std::ranges::find(tensors, column.name, &FileTensor::name);
  if (found == tensors.end()) return StateLost("the file lacks ", Quoted(column.name));
  column.shape.front() = rows;
  if (found->shape != column.shape) {
    return StateLost(Quoted(column.name), " has shape [", absl::StrJoin(found->shape, ", "),
                     "] instead of [", absl::StrJoin(column.shape, ", "), "]");
  }
  if (found->type.opaque || found->type.is_integer() != column.type.is_integer()) {
    return StateLost(Quoted(column.name), " must be of ",
                     column.type.floating ? "floats" : "integers");
  }
  column = std::move(*found);
  tensors.erase(found);
  return absl::OkStatus();
}

// The elements of the tensor that has this name, or 0 if there is none.
uint64_t LengthOf(const std::string& name, const std::vector<FileTensor>& tensors) {
  const auto found = std::ranges::find(tensors, name, &FileTensor::name);
  return found == tensors.end() ? 0 : found->elements();
}

absl::Status TakeColumnSet(ColumnSet& columns, std::vector<FileTensor>& tensors) {
  if (columns.is_dense()) return TakeColumn(columns.floats.front(), columns.rows(), tensors);
  if (columns.integers.empty()) return absl::OkStatus();
  const uint64_t rows = LengthOf(columns.integers.front().name, tensors);
  for (FileTensor& column : columns.integers) RETURN_IF_ERROR(TakeColumn(column, rows, tensors));
  for (FileTensor& column : columns.floats) RETURN_IF_ERROR(TakeColumn(column, rows, tensors));
  return absl::OkStatus();
}

template <typename T>
absl::Status ReadColumn(const FileTensor& column, uint64_t first, size_t count, DType as,
                        std::vector<T>& out) {
  out.resize(count * ColumnWidth(column));
  return column.Read(first * ColumnWidth(column), std::as_writable_bytes(std::span(out)),
                     ElementTypeOf(as));
}

}  // namespace

uint64_t ColumnSet::width() const {
  uint64_t sum = 0;
  for (const FileTensor& column : floats) sum += ColumnWidth(column);
  return sum;
}

std::vector<FileTensor> TableColumns::All() const {
  std::vector<FileTensor> all;
  for (const auto* list : {&rows.integers, &rows.floats, &sightings.integers, &sightings.floats}) {
    all.insert(all.end(), list->begin(), list->end());
  }
  if (deleted) all.push_back(*deleted);
  return all;
}

TableColumns ColumnsOf(const v1::Tensor& table, uint32_t index, bool with_state, DType float_type) {
  const std::string& name = table.name();
  TableColumns columns{.index = index};
  if (const uint64_t rows = table.table().dense_rows(); rows > 0 && !with_state) {
    columns.rows.floats = {NewColumn(name, {rows, table.shape(1)}, float_type)};
    return columns;
  }
  columns.rows.integers = {NewColumn(name + ".ids", {0}, DType::kI64)};
  columns.rows.floats = {NewColumn(name + ".weight", {0, table.shape(1)}, float_type)};
  if (!with_state) return columns;

  columns.rows.integers.push_back(NewColumn(name + ".steps", {0}, DType::kI64));
  for (const v1::Table::Slot& slot : table.table().slots()) {
    columns.rows.floats.push_back(
        NewColumn(name + ".state." + slot.name(), {0, slot.width()}, float_type));
  }
  if (table.table().admit_after() > 1) columns.sightings = SightingColumnsOf(name);
  return columns;
}

ColumnSet SightingColumnsOf(const std::string& table) {
  return {.integers = {NewColumn(table + ".sightings.ids", {0}, DType::kI64),
                       NewColumn(table + ".sightings.steps", {0}, DType::kI64)},
          // Half precision would round a count.
          .floats = {NewColumn(table + ".sightings.counts", {0}, DType::kF32)}};
}

FileTensor DeletedColumnOf(const std::string& table) {
  return NewColumn(table + ".deleted", {0}, DType::kI64);
}

absl::StatusOr<TableColumns> TakeColumns(const v1::Tensor& table, uint32_t index, bool with_deleted,
                                         std::vector<FileTensor>& tensors) {
  const std::string context = "table " + Quoted(table.name());
  if (!IsPossibleTable(table)) return StateLost(context, " has an impossible shape or state");
  // A count of steps is kept only beside the state.
  const bool with_state = table.steps() > 0 || std::ranges::count(tensors, table.name() + ".steps",
                                                                  &FileTensor::name) > 0;
  TableColumns columns = ColumnsOf(table, index, with_state, DType::kF32);
  if (ColumnSet sightings = SightingColumnsOf(table.name());
      with_state &&
      std::ranges::count(tensors, sightings.integers.front().name, &FileTensor::name) > 0) {
    columns.sightings = std::move(sightings);
  }
  if (with_deleted) {
    FileTensor& deleted = columns.deleted.emplace(DeletedColumnOf(table.name()));
    RETURN_IF_ERROR(
        Annotate(TakeColumn(deleted, LengthOf(deleted.name, tensors), tensors), context));
  }
  RETURN_IF_ERROR(Annotate(TakeColumnSet(columns.rows, tensors), context));
  RETURN_IF_ERROR(Annotate(TakeColumnSet(columns.sightings, tensors), context));
  if (columns.rows.is_dense()) {
    std::erase_if(tensors, [&](const FileTensor& tensor) {
      return std::ranges::count(table.aliases(), tensor.name) > 0;
    });
  }
  return columns;
}

absl::Status ReadColumns(const ColumnSet& columns, uint64_t first, size_t count, ColumnRows& out) {
  if (columns.is_dense()) {
    out.ids.resize(count);
    std::iota(out.ids.begin(), out.ids.end(), static_cast<int64_t>(first));
  } else {
    RETURN_IF_ERROR(ReadColumn(columns.integers.front(), first, count, DType::kI64, out.ids));
  }
  out.steps.clear();
  if (columns.has_steps()) {
    RETURN_IF_ERROR(ReadColumn(columns.integers.back(), first, count, DType::kI64, out.steps));
  }
  const size_t stride = columns.width();
  out.floats.resize(count * stride);
  std::vector<float> floats;
  size_t start = 0;
  for (const FileTensor& column : columns.floats) {
    RETURN_IF_ERROR(ReadColumn(column, first, count, DType::kF32, floats));
    const size_t width = ColumnWidth(column);
    for (size_t row = 0; row < count; ++row) {
      std::copy_n(&floats[row * width], width, &out.floats[row * stride + start]);
    }
    start += width;
  }
  return absl::OkStatus();
}

}  // namespace stepwell::storage
