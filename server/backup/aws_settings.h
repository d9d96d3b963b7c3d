#pragma once

#include <functional>
#include <string>

#include "absl/status/statusor.h"

namespace stepwell::server {

// Gives the value of an environment variable, which is empty if it is not set.
using Variables = std::function<std::string(const char* name)>;

// How to reach S3, from the variables and the shared files that the AWS tools use.
struct AwsSettings {
  // InvalidArgument if there are no credentials, or a setting or a file is malformed. No error
  // quotes a secret. Reads files.
  static absl::StatusOr<AwsSettings> Load(const Variables& variables);

  std::string access_key;
  std::string secret_key;
  std::string session_token;  // May be empty, as may `endpoint` and `ca_bundle`.
  std::string region;
  std::string endpoint;
  std::string ca_bundle;
};

}  // namespace stepwell::server
