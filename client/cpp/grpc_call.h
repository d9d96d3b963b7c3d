#pragma once

#include <memory>
#include <optional>
#include <string>

#include "client/cpp/call.h"
#include "proto/channel.h"

namespace stepwell {
inline namespace client {

// Starts `method` of the ParameterServer service, or any other by its "/service/method". If the
// channel is down, the first write waits for it, and remakes it meanwhile. With `shard`, any other
// server turns the call away.
std::unique_ptr<Call> StartGrpcCall(Channel& channel, const std::string& method,
                                    std::optional<size_t> shard);

}  // namespace client
}  // namespace stepwell
