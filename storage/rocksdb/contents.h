#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "stepwell/stored/records.pb.h"
#include "storage/rocksdb/disk.h"

namespace stepwell::storage {

// The one file in a record's directory that is not a table file. It accounts for all the others.
struct RecordContents {
  // DataLoss if it is damaged, or if a table file is missing or has another size.
  static absl::StatusOr<RecordContents> Read(RocksDisk& disk, const RocksDisk::Path& directory);
  // Lists the files in `directory`, and writes and syncs the contents file beside them.
  absl::Status Write(RocksDisk& disk, const RocksDisk::Path& directory);

  stored::Manifest manifest;
  // For each tensor, a byte with the number of the file that has its chunks.
  std::string homes;
  // RocksDB's MANIFEST for the rows, or empty if there are none. RocksDB would take damage to its
  // end for an unfinished write and open with fewer rows, so it is kept under this file's checksum.
  std::string row_catalog;
  std::map<std::string, stored::RecordFiles::File> tables;  // Its table files, by name.
  stored::RecordFiles::File own;                            // This file, once it has been read.
};

// Whether a file of a record has items, and not rows.
inline bool IsItemFile(const std::string& name) { return name.starts_with("items-"); }

}  // namespace stepwell::storage
