#pragma once

#include <memory>

#include "proto/credentials.h"
#include "server/commit/peer_link.h"
#include "server/replica/options.h"

namespace stepwell::server {

// The link from the shard in `options` to the others, over gRPC. It connects in the background.
std::unique_ptr<PeerLink> NewGrpcLink(const ModelOptions& options, const Credentials& credentials);

}  // namespace stepwell::server
