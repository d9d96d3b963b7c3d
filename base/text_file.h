#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"

namespace stepwell {

// Reads a file of settings or secrets, which may be a pipe, without any byte-order mark.
// InvalidArgument, with only the reason, if it is unreadable, over 1 MiB, or has a NUL, as UTF-16
// does.
absl::StatusOr<std::string> ReadTextFile(const std::filesystem::path& path);

}  // namespace stepwell
