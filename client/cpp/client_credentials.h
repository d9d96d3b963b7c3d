#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "proto/credentials.h"
#include "stepwell/client.h"

namespace stepwell {
inline namespace client {

// Takes what `options` leaves empty from the environment, and checks it all.
absl::StatusOr<Credentials> CredentialsFor(const ConnectOptions& options);

// InvalidArgument if a token would go unencrypted to `address` on another host, unless the user has
// allowed that with `insecure`.
absl::Status CheckTokenIsSafe(const std::string& address, const Credentials& credentials,
                              const ConnectOptions& options);

}  // namespace client
}  // namespace stepwell
