#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"

namespace stepwell::server {

// The one line of a file that holds a token or a password, without the line's end. InvalidArgument
// has neither the file's text nor its path, since a secret may have been given in place of that.
absl::StatusOr<std::string> ReadSecretLine(const std::filesystem::path& path);

}  // namespace stepwell::server
