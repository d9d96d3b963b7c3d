// Reads any bytes as a model file, and then all of its values. The first bytes choose the parser,
// so a corpus of one format fuzzes that format's.

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <string>

#include "formats/models/attachment_tensors.h"
#include "formats/models/conflicts.h"
#include "formats/models/naming.h"

namespace stepwell::storage {
namespace {

void ReadAll(const std::filesystem::path& path) {
  const absl::StatusOr<Contents> contents = ReadContents(path);
  if (!contents.ok()) return;
  if (const absl::StatusOr<FileRecord> record = ToRecord(*contents); record.ok()) {
    for (int index = 0; index < record->manifest.attachments_size(); ++index) {
      v1::Attachment attachment = record->manifest.attachments(index);
      CompleteAttachment(record->attachments[index], attachment).IgnoreError();
    }
    CheckNoConflicts(*contents, *record).IgnoreError();
    ColumnRows rows;
    for (const TableColumns& table : record->tables) {
      if (table.rows.rows() > 0)
        ReadColumns(table.rows, table.rows.rows() - 1, 1, rows).IgnoreError();
    }
  }
  for (const FileTensor& tensor : contents->tensors) {
    tensor.WriteTo([](std::span<const std::byte>) { return absl::OkStatus(); }).IgnoreError();
  }
}

}  // namespace
}  // namespace stepwell::storage

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  // A folder of its own, since an index names the files beside it.
  const auto folder =
      std::filesystem::temp_directory_path() / ("stepwell-fuzz-" + std::to_string(getpid()));
  std::filesystem::create_directory(folder);
  std::ofstream(folder / "input", std::ios::binary).write(data, static_cast<std::streamsize>(size));
  stepwell::storage::ReadAll(folder / "input");
  std::filesystem::remove_all(folder);
  return 0;
}
