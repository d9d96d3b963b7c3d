#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/arbiter/arbiter.h"

namespace stepwell::server {

// Keeps shard N's record in the key KEY/shard-N, and its version is the key's mod_revision.
// `endpoints` is HOST:PORT[,HOST:PORT]. Fails as NewArbiter does.
absl::StatusOr<std::unique_ptr<Arbiter>> NewEtcdArbiter(const std::string& endpoints,
                                                        const std::string& key,
                                                        const ArbiterOptions& options);

}  // namespace stepwell::server
