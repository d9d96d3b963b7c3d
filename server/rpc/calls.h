// What each call does, on each kind of server; the .proto files have their contracts. Errors name
// the model and the worker.

#pragma once

#include <string>

#include "base/errors.h"
#include "server/backup/backups.h"
#include "server/catalog/catalog.h"
#include "server/commit/follower.h"
#include "server/rpc/service.h"
#include "server/rpc/step_stream.h"
#include "server/standby/copy.h"

namespace stepwell::server {

// `link` is null for a server that is alone. All of the arguments must outlive the calls.
void AddLeadCalls(Service& service, Catalog& catalog, PeerLink* link);
void AddFollowerCalls(Service& service, Follower& follower, PeerLink& link);

// For a standby, which takes shipments and status calls, and refuses the rest.
void AddStandbyCalls(Service& service, Copy& copy);
// For a server that is not a standby: switchovers, and shipments that it must refuse. `copy` is
// null without an arbiter.
void AddPrimaryCalls(Service& service, Copy* copy);
// For a lead. `backups` is null without --backup-to.
void AddBackupCalls(Service& service, Backups* backups);

// The rest is shared by the functions above.

// GetCluster and GetStatus. `own_status` describes this server and the models that it leads.
void AddStatusCalls(Service& service, const ModelOptions& options, PeerLink* link,
                    std::function<v1::GetStatusResponse(const std::string& model)> own_status);

// The MemoryLog service, if `options` has a memory log.
void AddMemoryLogCalls(Service& service, const ModelOptions& options);

absl::Status About(const std::string& model, const std::string& worker, const absl::Status& status);

// Lets a call go on if its caller's token covers `model`.
absl::Status ClaimModel(Caller& caller, const std::string& model);

// The model that a request is about. A session, if it has one, decides.
template <typename Request>
const std::string& ModelOf(const Request& request) {
  if constexpr (!requires { request.session(); }) {
    return request.model();
  } else if constexpr (!requires { request.model(); }) {
    return request.session().model();
  } else {
    return request.has_session() ? request.session().model() : request.model();
  }
}

// Reads a call's first message, and claims the model that it is about.
template <typename Request>
absl::Status ReadFirst(FrameStream& stream, Request& request) {
  ASSIGN_OR_RETURN(const bool sent, stream.Read(request));
  if (!sent) return InvalidArgument("the call has no ", request.GetTypeName());
  return ClaimModel(stream.caller(), ModelOf(request));
}

// Serves a Step call. Its pushes go to the target that `find` returns for the call's session.
absl::Status ServeSteps(
    FrameStream& stream, Context& context,
    absl::FunctionRef<absl::StatusOr<std::unique_ptr<StepTarget>>(const v1::Session&)> find);

}  // namespace stepwell::server
