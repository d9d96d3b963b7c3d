#pragma once

#include <memory>
#include <optional>
#include <string>

#include "client/cpp/call.h"
#include "proto/channel.h"

namespace stepwell {
inline namespace client {

// Starts `method` of the ParameterServer service, or any other by its "/service/method". If the
// channel is down, the call waits for it. With `shard`, any other server turns it away.
std::unique_ptr<Call> StartGrpcCall(const Channel& channel, const std::string& method,
                                    std::optional<size_t> shard);

}  // namespace client
}  // namespace stepwell
