#pragma once

#include "absl/status/status.h"
#include "formats/models/contents.h"
#include "formats/models/naming.h"

namespace stepwell::storage {

// Looks for contradictions that editing a file can introduce. InvalidArgument, naming them, if
// copies of a tied weight differ or a table has an id twice. `record` was made from `contents`.
// Blocks.
absl::Status CheckNoConflicts(const Contents& contents, const FileRecord& record);

}  // namespace stepwell::storage
