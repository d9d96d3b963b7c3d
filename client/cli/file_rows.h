#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "client/cpp/row_frames.h"
#include "stepwell/stored/records.pb.h"
#include "storage/formats/models/table_columns.h"

namespace stepwell::cli {

// The rows of a file's tables, about a frame at a time. The arguments must outlive it.
class FileRows final : public RowStream {
 public:
  FileRows(const stored::Manifest& manifest, const std::vector<storage::TableColumns>& tables);

  // DataLoss, naming the table, for a row that no export of the manifest's step could have.
  absl::StatusOr<std::optional<RowSpan>> ReadRows() override;

  // Of all the rows, with floats as float32.
  uint64_t bytes() const;

 private:
  struct Run {
    const storage::ColumnSet* columns = nullptr;
    RowSpan kind;  // With no rows.
  };

  absl::Status Read(const Run& run);

  const stored::Manifest& manifest_;
  std::vector<Run> runs_;
  size_t run_ = 0;
  uint64_t row_ = 0;  // In that run.
  storage::ColumnRows held_;
};

}  // namespace stepwell::cli
