// The file that an export writes, whether of a model or of its tables alone.

#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "client/cli/commands.h"
#include "formats/models/file_recorder.h"
#include "stepwell/stored/records.pb.h"

namespace stepwell::cli {

struct Target {
  std::filesystem::path path;  // As the user gave it.
  stored::Manifest manifest;
};

absl::StatusOr<storage::FileFormat> FormatOf(const std::filesystem::path& path);

// Refuses files that could not be written, before any work is done.
absl::Status CheckTargets(const Arguments& arguments);

// The absolute path at which to write `given`, with links followed. It refuses a folder, and the
// names that FileRecorder reserves. "-" is returned as it is: it has no folder, so its spools
// become temporary files.
absl::StatusOr<std::filesystem::path> Resolve(const std::filesystem::path& given);

// For errors: `in "/data"`.
std::string DescribePlace(const std::filesystem::path& path);

// Writes `target` to `path`, in the format of its own name. Blocks.
absl::Status Write(const Target& target, const std::filesystem::path& path, ChunkSource& chunks,
                   storage::Precision precision, storage::FileOptions options = {});

// Clears the fields of `tensor` that make sense only with its optimizer state and the model's step.
void KeepOnlyWeights(v1::Tensor& tensor);

// What to print once `file` has what `done` describes. If the file went to standard output, this
// tells standard error instead.
std::string Report(const std::string& done, const std::filesystem::path& file,
                   const std::string& more = "");

}  // namespace stepwell::cli
