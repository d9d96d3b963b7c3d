// A record's directory as files, which is how it goes from one server to another.

#pragma once

#include <functional>
#include <memory>
#include <string>

#include "storage/record_store.h"
#include "storage/rocksdb/disk.h"

namespace stepwell::storage {

// Lists the files of the record in `directory`. The result's key is left empty.
absl::StatusOr<stored::RecordFiles> ListRecordFiles(RocksDisk& disk,
                                                    const RocksDisk::Path& directory);

// Links the `files` of the record in `directory` into `scratch`, which is empty.
absl::StatusOr<std::unique_ptr<HeldRecord>> HoldRecordFiles(RocksDisk& disk,
                                                            stored::RecordFiles files,
                                                            const RocksDisk::Path& directory,
                                                            RocksDisk::Scratch scratch);

// What a copy needs of its store.
struct CopyTarget {
  // Links the file of record `key` that has that id.
  std::function<absl::Status(const std::string& key, const std::string& id,
                             const RocksDisk::Path& link)>
      share;
  // Commits a directory that is whole and synced.
  std::function<absl::Status(const RocksDisk::Path& draft)> publish;
};

// Makes the record in `draft`, which is empty.
absl::StatusOr<std::unique_ptr<RecordCopy>> CopyRecordFiles(RocksDisk& disk,
                                                            stored::RecordFiles files,
                                                            RocksDisk::Scratch draft,
                                                            CopyTarget target);

}  // namespace stepwell::storage
