#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "storage/formats/models/contents.h"
#include "storage/formats/models/table_spool.h"
#include "storage/recorder.h"

namespace stepwell::storage {

// Keeps each record as a file in one folder, which other programs can read and write. A key that
// can be the name of a file is that name. It writes one format, and reads them all.
//
// A record in the making takes as much of the folder's disk again, in a file with no name.
class FileRecorder final : public Recorder {
 public:
  // A record with tables needs their rows in `tables`, by the time that its last chunk is taken.
  FileRecorder(std::filesystem::path folder, FileFormat format, const TableSpool* tables = nullptr);

  // As Load, along with the columns of the record's tables, from the same file.
  absl::StatusOr<LoadedRecord> LoadWithTables(const std::string& key, Device& device,
                                              std::vector<TableColumns>& tables);

  absl::StatusOr<std::vector<std::string>> List(const std::string& prefix) override;
  absl::Status Remove(const std::string& key) override;

 private:
  class Writer;
  class Reader;

  std::string format() const override { return FormatName(format_); }
  absl::StatusOr<std::unique_ptr<ItemWriter>> SaveItems(const std::string& key) override;
  absl::StatusOr<std::unique_ptr<ItemReader>> LoadItems(const std::string& key) override;

  const std::filesystem::path folder_;
  const FileFormat format_;
  const TableSpool* const tables_;
  // Where LoadItems leaves a file's tables, if anywhere.
  std::vector<TableColumns>* loaded_tables_ = nullptr;
};

}  // namespace stepwell::storage
