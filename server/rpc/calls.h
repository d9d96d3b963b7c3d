// What each call does, on each kind of server; the .proto files have their contracts. Errors name
// the model and the worker.

#pragma once

#include <string>

#include "server/follower/follower.h"
#include "server/model/registry.h"
#include "server/rpc/service.h"
#include "server/rpc/step_stream.h"

namespace stepwell::server {

// `link` is null for a server that is alone. All of the arguments must outlive the calls.
void AddLeadCalls(Service& service, Registry& registry, ShardLink* link);
void AddFollowerCalls(Service& service, Follower& follower, ShardLink& link);

// What the two have in common.

// GetCluster and GetStatus. `own_status` describes this server and the models that it leads.
void AddStatusCalls(Service& service, const ModelOptions& options, ShardLink* link,
                    std::function<v1::GetStatusResponse(const std::string& model)> own_status);

absl::Status About(const std::string& model, const std::string& worker, const absl::Status& status);

absl::Status ReadFirst(FrameStream& stream, google::protobuf::MessageLite& request);

// Serves a Step call, to the target that `find` gives for its session.
absl::Status ServeSteps(
    FrameStream& stream, Context& context,
    absl::FunctionRef<absl::StatusOr<std::unique_ptr<StepTarget>>(const v1::Session&)> find);

}  // namespace stepwell::server
