#pragma once

#include <memory>
#include <string>

#include "client/cpp/call.h"

namespace grpc {
class Channel;
}  // namespace grpc

namespace stepwell {
inline namespace client {

// Starts `method` of the ParameterServer service. If the channel is down, the call waits for it.
std::unique_ptr<Call> StartGrpcCall(const std::shared_ptr<grpc::Channel>& channel,
                                    const std::string& method);

}  // namespace client
}  // namespace stepwell
