#pragma once

#include <filesystem>

#include "absl/status/status.h"
#include "storage/file_system.h"
#include "storage/record_store.h"

namespace stepwell::storage {

// Brings a data directory of format 1 to the current format. It leaves any directory, a new one
// too, in a state that release 0.1 refuses. Call it with the directory locked, before Volume::Open,
// and do not open the volume unless it succeeds. It may be killed at any point and called again.
//
// A damaged record or journal does not make it fail: loading that is DataLoss afterwards, and the
// old data is kept. It fails, and the old data stays whole, with
//   DataLoss           if what all models share is damaged, or acknowledged writes are missing
//   Unimplemented      if the old database has the label of a later format
//   ResourceExhausted  if the disk has no room for a second copy
//   Unavailable        for any other failure
absl::Status MigrateIfNeeded(FileSystem& files, RecordStores& stores,
                             const std::filesystem::path& directory);

}  // namespace stepwell::storage
