#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "formats/models/table_columns.h"
#include "stepwell/stored/records.pb.h"
#include "storage/recorder.h"

namespace stepwell::storage {

// Gathers the rows of a manifest's tables, which come in no order and with no count in advance,
// into columns. Each column waits in an unnamed file. For one thread at a time.
class TableSpool {
 public:
  // The tables' shapes must be [0, dim]. Without state, only ids and values are kept.
  TableSpool(std::filesystem::path folder, const stored::Manifest& manifest, bool with_state,
             Precision precision);

  // Adds a table that the manifest has gained, at position `index`.
  void AddTable(const v1::Tensor& spec, uint32_t index, bool with_deleted);

  // Adds rows, which must be as wide as the table says: in FORM_RECORDS or FORM_SIGHTINGS, or
  // without state in FORM_VALUES too. FORM_IDS are of rows that were deleted. A finite value that
  // the precision cannot hold is refused as OutOfRange. Blocks.
  absl::Status Add(const std::string& table, v1::Rows::Form form, std::span<const int64_t> ids,
                   std::span<const int64_t> steps, std::span<const float> floats);

  // Call it after the last Add. A dense table's missing rows become zeros, which is
  // InvalidArgument if they start as anything else. Blocks.
  absl::Status Finish();

  std::vector<TableColumns> tables() const;

 private:
  struct Table {
    TableColumns columns;
    bool starts_as_zeros = false;
    uint64_t placed = 0;  // The rows that have come, if it is dense.
  };

  absl::StatusOr<SharedFile*> FileOf(FileTensor& column);
  absl::Status Append(FileTensor& column, size_t rows, std::span<const std::byte> bytes);
  // Writes each row of a dense column at its id.
  absl::Status Place(FileTensor& column, std::span<const int64_t> ids,
                     std::span<const std::byte> bytes);

  const std::filesystem::path folder_;
  const bool with_state_;
  const DType float_type_;
  std::map<std::string, Table> tables_;
  std::map<const FileTensor*, std::shared_ptr<SharedFile>> files_;
};

}  // namespace stepwell::storage
