#pragma once

#include <memory>

#include "proto/credentials.h"
#include "server/model/options.h"
#include "server/model/shard_link.h"

namespace stepwell::server {

// The link from the shard in `options` to the others, over gRPC. It connects in the background.
std::unique_ptr<ShardLink> NewGrpcLink(const ModelOptions& options, const Credentials& credentials);

}  // namespace stepwell::server
