#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "absl/status/statusor.h"

namespace stepwell::server {

// Values, by the setting's name in lower case. A setting that is indented under "s3 =" is named
// "s3.SETTING".
using AwsSection = std::map<std::string, std::string>;

// Sections, by name. The name in [profile  "my job"] is `profile my job`.
using AwsFile = std::map<std::string, AwsSection>;

// Reads an AWS config or credentials file, with the syntax that the AWS CLI accepts. As there, a
// value keeps any quotes and any text that looks like a comment. A file that does not exist is
// empty. InvalidArgument gives the path and a line's number, and never the line's text.
absl::StatusOr<AwsFile> ReadAwsFile(const std::filesystem::path& path);

}  // namespace stepwell::server
