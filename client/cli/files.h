// The subcommands that move models between a server and files. Warnings go to standard error.

#pragma once

#include <filesystem>
#include <string>

#include "client/cli/commands.h"
#include "formats/models/naming.h"
#include "stepwell/stored/records.pb.h"
#include "storage/recorder.h"

namespace stepwell::cli {

Output Export(const Client& client, const Arguments& arguments);
// What Export does for `table` or `since`, once it has checked the names.
Output ExportRows(const Client& client, const Arguments& arguments);
Output Import(const Client& client, const Arguments& arguments);

// Needs no server.
Output Inspect(const Arguments& arguments);

// Helpers that those subcommands share.

// The name of a file that stands for standard input or output.
inline constexpr const char* kStandardStream = "-";

struct LoadedFile {
  storage::Contents contents;
  storage::FileRecord record;
};

// Opens a file and checks it, with its checksums unless it is said to be `edited`. Blocks.
absl::StatusOr<LoadedFile> LoadFile(const std::filesystem::path& path, bool edited);

using storage::IsState;
// Whether any of the tables has its optimizer's state.
bool HasRowState(const std::vector<storage::TableColumns>& tables);
size_t TotalChunks(const stored::Manifest& manifest);
// The size of the manifest's tensors, and of those attachments whose contents travel in frames.
uint64_t FramedBytes(const stored::Manifest& manifest);

// Where the optimizer's state goes beside a Burn module: "m-optim.mpk" for "m.mpk".
std::filesystem::path CompanionOf(const std::filesystem::path& module);

void Warn(const std::string& message);
void WarnOfHalfState();

}  // namespace stepwell::cli
