#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"

namespace stepwell {

// The bytes of a file of settings or secrets, which may be a pipe. InvalidArgument, with only the
// reason, if it is unreadable or over 1 MiB.
absl::StatusOr<std::string> ReadSmallFile(const std::filesystem::path& path);

// The same file as a TextStream reads it. Also InvalidArgument if it has a NUL.
absl::StatusOr<std::string> ReadTextFile(const std::filesystem::path& path);

}  // namespace stepwell
