#pragma once

#include <memory>

#include "proto/credentials.h"
#include "server/commit/peer_link.h"
#include "server/replica/options.h"

namespace stepwell::server {

// The link from the shard in `options` to the others, over gRPC. It connects in the background, and
// follows each shard to its primary. `options` must outlive it.
std::unique_ptr<PeerLink> NewGrpcLink(const ModelOptions& options, const Credentials& credentials);

// Puts the failure of a call to another server in an operator's words. Whatever gRPC itself reports
// means that the outcome is unknown, and becomes Unavailable.
absl::Status ExplainPeerFailure(const absl::Status& status);

}  // namespace stepwell::server
