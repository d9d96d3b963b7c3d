#pragma once

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/app/server_config.h"
#include "server/app/settings.h"

namespace stepwell::server {

// Looks up an environment variable, as std::getenv does.
using Environment = absl::FunctionRef<const char*(const char* name)>;

// Takes each setting from its flag, else its variable, else the config file, else its default. An
// empty variable counts as unset. An error is one line that says where the bad value came from.
absl::StatusOr<ServerConfig> LoadConfig(GivenValues flags, Environment environment);

}  // namespace stepwell::server
