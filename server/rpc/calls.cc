#include "server/rpc/calls.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "proto/edition.h"
#include "proto/error_detail.h"
#include "server/commit/membership.h"
#include "server/memlog/memory_log.h"
#include "stepwell/memlog/v1/service.pb.h"

namespace stepwell::server {
namespace {

constexpr absl::Duration kGatherEventsFor = absl::Milliseconds(50);
constexpr absl::Duration kLongestSilence = absl::Seconds(1);
constexpr size_t kEventsInResponse = 512;

absl::Status WatchMemory(FrameStream& stream, MemoryLog& log) {
  RETURN_IF_ERROR(stream.caller().Claim(""));  // The events name every model.
  memlog::v1::WatchRequest request;
  RETURN_IF_ERROR(stream.Read(request).status());
  ASSIGN_OR_RETURN(const MemoryLog::Watch watch, log.StartWatch());

  for (absl::Time last_sign = absl::InfinitePast();;) {
    if (absl::Now() > last_sign + kLongestSilence) {
      RETURN_IF_ERROR(stream.Write(memlog::v1::WatchResponse()));
      last_sign = absl::Now();
    }
    const std::vector<MemoryEventRef> events = watch->Take(kGatherEventsFor);
    RETURN_IF_ERROR(stream.CheckOpen());
    for (size_t first = 0; first < events.size(); first += kEventsInResponse) {
      memlog::v1::WatchResponse response;
      const size_t end = std::min(events.size(), first + kEventsInResponse);
      for (size_t index = first; index < end; ++index) *response.add_events() = *events[index];
      RETURN_IF_ERROR(stream.Write(response));
    }
  }
}

}  // namespace

void AddStatusCalls(Service& service, const ModelOptions& options, PeerLink* link,
                    std::function<v1::GetStatusResponse(const std::string& model)> own_status) {
  service.AddUnary<v1::GetClusterRequest>(
      {kClientCalls, "GetCluster", Access::kRead},
      [&options](const auto& /*request*/, Caller& /*caller*/) {
        absl::StatusOr<v1::GetClusterResponse> response = v1::GetClusterResponse();
        response->set_edition(kEdition);
        for (size_t shard = 0; shard < options.shards() && !options.alone(); ++shard) {
          response->add_addresses(options.AddressOf(shard));
        }
        if (options.copies != nullptr) options.copies->Describe(*response);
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

void AddMemoryLogCalls(Service& service, const ModelOptions& options) {
  // The options hold the log as an observer, so that the lower folders need not include it.
  auto* log = dynamic_cast<MemoryLog*>(options.memory_observer);
  if (log == nullptr) return;
  service.AddStream({"/stepwell.memlog.v1.MemoryLog/", "Watch", Access::kAdmin},
                    [log](FrameStream& stream) { return WatchMemory(stream, *log); });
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
