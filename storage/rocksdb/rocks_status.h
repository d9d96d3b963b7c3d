#pragma once

#include <rocksdb/status.h>

#include "absl/status/status.h"

namespace stepwell::storage {

// `status` on one line, under the code that Recorder documents. A missing file is DataLoss.
absl::Status FromRocks(const rocksdb::Status& status);

// Logs a failure to delete what nothing refers to any more. The next start-up tries again.
void WarnIfNotFreed(const rocksdb::Status& status);

}  // namespace stepwell::storage
