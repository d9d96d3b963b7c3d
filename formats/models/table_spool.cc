#include "formats/models/table_spool.h"

#include <algorithm>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "tensor/casts.h"

namespace stepwell::storage {
namespace {

// In bytes. Beyond any disk, and low enough that no offset overflows.
constexpr uint64_t kLargestColumn = uint64_t{1} << 52;

}  // namespace

TableSpool::TableSpool(std::filesystem::path folder, const stored::Manifest& manifest,
                       bool with_state, Precision precision)
    : folder_(std::move(folder)), with_state_(with_state), float_type_(FloatType(precision)) {
  for (int index = 0; index < manifest.tensors_size(); ++index) {
    const v1::Tensor& spec = manifest.tensors(index);
    if (spec.role() == v1::ROLE_TABLE) AddTable(spec, index, /*with_deleted=*/false);
  }
}

void TableSpool::AddTable(const v1::Tensor& spec, uint32_t index, bool with_deleted) {
  Table& table = tables_[spec.name()];
  table.columns = ColumnsOf(spec, index, with_state_, float_type_);
  if (with_deleted) table.columns.deleted = DeletedColumnOf(spec.name());
  table.starts_as_zeros = spec.table().init().std() == 0;
}

absl::Status TableSpool::Add(const std::string& table, v1::Rows::Form form,
                             std::span<const int64_t> ids, std::span<const int64_t> steps,
                             std::span<const float> floats) {
  Table& spooled = tables_.at(table);
  TableColumns& all = spooled.columns;
  if (form == v1::Rows::FORM_IDS) {
    if (!all.deleted) return InvalidArgument("it has no place for deleted ids");
    return Append(*all.deleted, ids.size(), std::as_bytes(ids));
  }
  if (form == v1::Rows::FORM_SIGHTINGS && with_state_ && all.sightings.floats.empty()) {
    all.sightings = SightingColumnsOf(table);
  }
  ColumnSet& columns = form == v1::Rows::FORM_SIGHTINGS ? all.sightings : all.rows;
  const size_t rows = ids.size();
  if (columns.floats.empty() || rows == 0) return absl::OkStatus();
  if (columns.is_dense()) {
    spooled.placed += rows;
  } else {
    RETURN_IF_ERROR(Append(columns.integers.front(), rows, std::as_bytes(ids)));
  }
  if (columns.has_steps()) {
    RETURN_IF_ERROR(Append(columns.integers.back(), rows, std::as_bytes(steps)));
  }

  const size_t stride = floats.size() / rows;
  size_t start = 0;
  std::vector<float> gathered;
  std::vector<std::byte> encoded;
  for (FileTensor& column : columns.floats) {
    const size_t width = ColumnWidth(column);
    gathered.resize(rows * width);
    for (size_t row = 0; row < rows; ++row) {
      std::copy_n(&floats[row * stride + start], width, &gathered[row * width]);
    }
    start += width;
    RETURN_IF_ERROR(CheckFits(Quoted(column.name), gathered, *column.type.floating));
    encoded.resize(gathered.size() * column.type.bytes);
    EncodeFloats(gathered, *column.type.floating, encoded);
    RETURN_IF_ERROR(columns.is_dense() ? Place(column, ids, encoded)
                                       : Append(column, rows, encoded));
  }
  return absl::OkStatus();
}

absl::Status TableSpool::Finish() {
  for (auto& [name, table] : tables_) {
    if (!table.columns.rows.is_dense()) continue;
    FileTensor& column = table.columns.rows.floats.front();
    const uint64_t rows = table.columns.rows.rows();
    if (table.placed < rows && !table.starts_as_zeros) {
      return InvalidArgument("table ", Quoted(name), " stands for a tensor of ", rows,
                             " rows, and holds only ", table.placed,
                             "; load the others, or export without --weights-only");
    }
    RETURN_IF_ERROR(FileOf(column).status());
  }
  return absl::OkStatus();
}

absl::StatusOr<SharedFile*> TableSpool::FileOf(FileTensor& column) {
  std::shared_ptr<SharedFile>& file = files_[&column];
  if (file) return file.get();
  if (column.shape.front() > kLargestColumn / ColumnWidth(column) / column.type.bytes) {
    return ResourceExhausted(Quoted(column.name), " is too large for a file");
  }
  ASSIGN_OR_RETURN(file, SharedFile::Unnamed(folder_));
  column.source = file;
  RETURN_IF_ERROR(file->Grow(column.bytes()));
  return file.get();
}

absl::Status TableSpool::Append(FileTensor& column, size_t rows, std::span<const std::byte> bytes) {
  ASSIGN_OR_RETURN(SharedFile* const file, FileOf(column));
  column.shape.front() += rows;
  return file->Append(bytes);
}

absl::Status TableSpool::Place(FileTensor& column, std::span<const int64_t> ids,
                               std::span<const std::byte> bytes) {
  ASSIGN_OR_RETURN(SharedFile* const file, FileOf(column));
  for (const int64_t id : ids) {
    if (id < 0 || std::cmp_greater_equal(id, column.shape.front())) {
      return InvalidArgument("it stands for a tensor of ", column.shape.front(),
                             " rows, and has a row ", id,
                             "; delete that row, or export without --weights-only");
    }
  }
  const size_t row_bytes = bytes.size() / ids.size();
  for (size_t first = 0, end = 1; first < ids.size(); first = end++) {
    while (end < ids.size() && ids[end] == ids[end - 1] + 1) ++end;
    RETURN_IF_ERROR(file->Write(ids[first] * row_bytes,
                                bytes.subspan(first * row_bytes, (end - first) * row_bytes)));
  }
  return absl::OkStatus();
}

std::vector<TableColumns> TableSpool::tables() const {
  std::vector<TableColumns> list;
  list.reserve(tables_.size());
  for (const auto& [name, table] : tables_) list.push_back(table.columns);
  return list;
}

}  // namespace stepwell::storage
