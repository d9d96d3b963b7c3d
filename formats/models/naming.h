// Between the tensors of a record and those of a file: what optimizer state and tied weights are
// called there, and the manifest that Stepwell's own files carry in their metadata.

#pragma once

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "formats/models/contents.h"
#include "formats/models/scan_entries.h"
#include "formats/models/table_columns.h"
#include "stepwell/stored/records.pb.h"

namespace stepwell::storage {

inline bool IsState(const v1::Tensor& tensor) { return tensor.role() == v1::ROLE_STATE; }

// A record whose values are in files.
struct FileRecord {
  stored::Manifest manifest;
  std::vector<FileTensor> values;  // One for each of the manifest's tensors.
  std::vector<TableColumns> tables;
  std::vector<FileTensor> attachments;  // One for each of the manifest's attachments.
  std::optional<ScanEntries> scan;      // Set by ToRecord, for an export of tables alone.
  std::optional<uint64_t> version;      // Set by ToRecord, for an export of a published model.
};

// Adds a tensor that the server is only to keep.
void AddAttachment(FileRecord& record, const FileTensor& tensor);

// A Burn format holds either a module or optimizer state, and refuses a record with both. It reads
// all the values, for their checksums. Blocks.
absl::StatusOr<Contents> ToContents(const FileRecord& record, FileFormat format);

// In a file from elsewhere, floats are parameters, integers buffers, and floats of 8 bits or
// fewer attachments. State from a Burn optimizer is named by its parameter's id, since the file has
// nothing else. The values are not checked. An export of a published model counts as a file from
// elsewhere, but has checksums.
absl::StatusOr<FileRecord> ToRecord(Contents contents);

}  // namespace stepwell::storage
