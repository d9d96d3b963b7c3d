#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/arbiter/arbiter.h"

namespace stepwell::server {

// Keeps shard N's record in an annotation of the Kubernetes Lease NAME-N, and its version is the
// Lease's resourceVersion. A Lease without the annotation is a record with no text. Fails as
// NewArbiter does.
absl::StatusOr<std::unique_ptr<Arbiter>> NewLeaseArbiter(const std::string& name_space,
                                                         const std::string& name,
                                                         const ArbiterOptions& options);

}  // namespace stepwell::server
