#include "storage/formats/models/table_spool.h"

#include <algorithm>
#include <utility>

#include "base/status_macros.h"
#include "base/text.h"
#include "storage/precision.h"
#include "tensor/casts.h"

namespace stepwell::storage {

TableSpool::TableSpool(std::filesystem::path folder, const stored::Manifest& manifest,
                       bool with_state, Precision precision)
    : folder_(std::move(folder)) {
  for (int index = 0; index < manifest.tensors_size(); ++index) {
    const v1::Tensor& spec = manifest.tensors(index);
    if (spec.role() != v1::ROLE_TABLE) continue;
    tables_[spec.name()] = ColumnsOf(spec, index, with_state, FloatType(precision));
  }
}

absl::Status TableSpool::Add(const std::string& table, v1::Rows::Form form,
                             std::span<const int64_t> ids, std::span<const int64_t> steps,
                             std::span<const float> floats) {
  TableColumns& all = tables_.at(table);
  ColumnSet& columns = form == v1::Rows::FORM_SIGHTINGS ? all.sightings : all.rows;
  const size_t rows = ids.size();
  if (columns.integers.empty() || rows == 0) return absl::OkStatus();
  RETURN_IF_ERROR(Append(columns.integers.front(), rows, std::as_bytes(ids)));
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
    if (column.type.floating == DType::kF16) {
      RETURN_IF_ERROR(CheckFitsHalf(Quoted(column.name), gathered));
    }
    encoded.resize(gathered.size() * column.type.bytes);
    EncodeFloats(gathered, *column.type.floating, encoded);
    RETURN_IF_ERROR(Append(column, rows, encoded));
  }
  return absl::OkStatus();
}

absl::Status TableSpool::Append(FileTensor& column, size_t rows, std::span<const std::byte> bytes) {
  std::shared_ptr<File>& file = files_[&column];
  if (!file) {
    ASSIGN_OR_RETURN(file, File::Unnamed(folder_));
    column.source = file;
  }
  column.shape.front() += rows;
  return file->Append(bytes);
}

std::vector<TableColumns> TableSpool::tables() const {
  std::vector<TableColumns> list;
  list.reserve(tables_.size());
  for (const auto& [name, columns] : tables_) list.push_back(columns);
  return list;
}

}  // namespace stepwell::storage
