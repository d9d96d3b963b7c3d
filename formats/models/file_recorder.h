#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "formats/models/attachment_spool.h"
#include "formats/models/contents.h"
#include "formats/models/naming.h"
#include "formats/models/table_spool.h"
#include "storage/recorder.h"

namespace stepwell::storage {

// What a file takes besides the chunks of its record. The spools must be complete by the time that
// the last chunk is taken.
struct FileOptions {
  // Needed for a record with tables, and for one with attachments.
  const TableSpool* tables = nullptr;
  const AttachmentSpool* attachments = nullptr;
  // Writes floats as their `file_dtype`, with the bits of any originals. Otherwise they have the
  // record's precision.
  bool own_float_types = false;
  // A file descriptor to write to, in place of a file in the folder.
  std::optional<int> stream;
};

// Keeps each record as a file in one folder, which other programs can read and write. A key that
// can be the name of a file is that name. It writes one format, and reads them all.
//
// A record in the making takes as much of the folder's disk again, in a file with no name.
// For a stream, that is a temporary file.
class FileRecorder final : public Recorder {
 public:
  FileRecorder(std::filesystem::path folder, FileFormat format, FileOptions options = {});

  absl::StatusOr<std::vector<std::string>> List(const std::string& prefix) override;
  absl::Status Remove(const std::string& key) override;

 private:
  class Writer;
  class Reader;

  // As SharedFile::Unnamed takes it.
  std::filesystem::path SpoolFolder() const { return options_.stream ? "" : folder_; }

  std::string format() const override { return FormatName(format_); }
  absl::StatusOr<std::unique_ptr<ItemWriter>> SaveItems(const std::string& key) override;
  absl::StatusOr<std::unique_ptr<ItemReader>> LoadItems(const std::string& key) override;

  const std::filesystem::path folder_;
  const FileFormat format_;
  const FileOptions options_;
};

}  // namespace stepwell::storage
