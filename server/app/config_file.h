#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "server/app/settings.h"

namespace stepwell::server {

// Reads a TOML file of settings, whose keys may have "-" or "_" between words. Fails, naming the
// line, on bad syntax and on a key that is unknown or repeated. The values are not judged.
absl::StatusOr<GivenValues> ReadConfigFile(const std::filesystem::path& path);

}  // namespace stepwell::server
