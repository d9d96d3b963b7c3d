// Converts between a stored model and the v1::Job that carries it to another cluster.

#pragma once

#include "absl/status/statusor.h"
#include "stepwell/stored/records.pb.h"

namespace stepwell::server {

// InvalidArgument if it is too large to send.
absl::StatusOr<v1::Job> JobOf(const stored::ModelHeader& header);

// A header with no name or id yet, in which no worker has a session. InvalidArgument if `job` is
// past a limit or contradicts itself.
absl::StatusOr<stored::ModelHeader> HeaderOf(const v1::Job& job);

}  // namespace stepwell::server
