#pragma once

#include "absl/status/statusor.h"
#include "client/cli/commands.h"
#include "formats/models/naming.h"

namespace stepwell::cli {

// The files that an import reads, as one record.
struct ImportFiles {
  // With a manifest that is ready to send.
  storage::FileRecord record;
  // Where the optimizer's state came from, unless that is the model's file or nowhere.
  std::string state_file;
};

// Reads and checks the model's file, and that of its optimizer's state if there is one. Blocks.
absl::StatusOr<ImportFiles> LoadImportFiles(const Arguments& arguments);

}  // namespace stepwell::cli
