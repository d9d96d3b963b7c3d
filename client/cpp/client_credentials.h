#pragma once

#include "absl/status/statusor.h"
#include "proto/credentials.h"
#include "stepwell/client.h"

namespace stepwell {
inline namespace client {

// Takes what `options` leaves empty from the environment, and checks it all.
absl::StatusOr<Credentials> CredentialsFor(const ConnectOptions& options);

}  // namespace client
}  // namespace stepwell
