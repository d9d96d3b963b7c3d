#include "server/rpc/calls.h"

#include <algorithm>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "proto/edition.h"
#include "proto/error_detail.h"
#include "server/commit/membership.h"

namespace stepwell::server {

void AddStatusCalls(Service& service, const ModelOptions& options, PeerLink* link,
                    std::function<v1::GetStatusResponse(const std::string& model)> own_status) {
  service.AddUnary<v1::GetClusterRequest>(
      {kClientCalls, "GetCluster", Access::kRead},
      [&options](const auto& /*request*/, Caller& /*caller*/) {
        absl::StatusOr<v1::GetClusterResponse> response = v1::GetClusterResponse();
        response->set_edition(kEdition);
        if (!options.alone()) {
          *response->mutable_addresses() = {options.cluster.begin(), options.cluster.end()};
        }
        return response;
      });
  service.AddUnary<v1::GetStatusRequest>(
      {kClientCalls, "GetStatus", Access::kRead},
      [&options, link, own_status = std::move(own_status)](
          const v1::GetStatusRequest& request,
          Caller& caller) -> absl::StatusOr<v1::GetStatusResponse> {
        if (!request.model().empty()) RETURN_IF_ERROR(ClaimModel(caller, request.model()));
        ASSIGN_OR_RETURN(const Grant grant, caller.Check());
        v1::GetStatusResponse status = own_status(request.model());
        if (link != nullptr) status = GatherStatus(std::move(status), request, options, *link);
        auto& models = *status.mutable_models();
        const auto hidden = [&](const auto& model) { return !grant.Covers(model.name()); };
        models.erase(std::remove_if(models.begin(), models.end(), hidden), models.end());
        // Without the lead nobody knows, and the shards are what there is to show.
        const bool known = status.shards().empty() || status.shards(0).problem().empty();
        if (request.model().empty() || !status.models().empty() || !known) return status;
        return About(request.model(), "", NotFound("there is no such model"));
      });
}

absl::Status About(const std::string& model, const std::string& worker,
                   const absl::Status& status) {
  if (status.ok()) return status;
  return Annotate(status, "model ", Quoted(model),
                  worker.empty() ? "" : ", worker " + Quoted(worker));
}

absl::Status ClaimModel(Caller& caller, const std::string& model) {
  return About(model, "", caller.Claim(model));
}

absl::Status ServeSteps(
    FrameStream& stream, Context& context,
    absl::FunctionRef<absl::StatusOr<std::unique_ptr<StepTarget>>(const v1::Session&)> find) {
  v1::StepRequest frame;
  ASSIGN_OR_RETURN(const bool sent, stream.Read(frame));
  if (!sent) return absl::OkStatus();
  const v1::Session session = frame.session();
  RETURN_IF_ERROR(ClaimModel(stream.caller(), session.model()));
  const auto target = find(session);
  const absl::Status status =
      target.ok() ? StepStream(stream, **target, context.workspace).Serve(frame) : target.status();
  if (!status.ok() && !absl::IsCancelled(status) && !absl::IsUnavailable(status)) {
    const bool diverged = DetailOf(status).reason() == v1::ErrorDetail::REASON_DIVERGED;
    context.observer.OnPushRefused(diverged ? NonFinite.code : status.code());
  }
  return About(session.model(), session.worker(), status);
}

}  // namespace stepwell::server
