#pragma once

#include "proto/credentials.h"
#include "server/standby/standby_link.h"

namespace stepwell::server {

// Makes links to the other copies of `shard`, over gRPC.
Dial DialOverGrpc(uint32_t shard, Credentials credentials);

}  // namespace stepwell::server
