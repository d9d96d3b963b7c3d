#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"

namespace stepwell::server {

// Reads a file of one line that holds a token or a password, and drops the line ending. An error
// quotes neither the text nor the path, since a user may have given the secret in place of the
// path.
absl::StatusOr<std::string> ReadSecretLine(const std::filesystem::path& path);

}  // namespace stepwell::server
