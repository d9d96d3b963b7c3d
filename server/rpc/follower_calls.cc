// The calls that a follower serves.

#include <memory>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "server/commit/membership.h"
#include "server/job/requests.h"
#include "server/rpc/calls.h"

namespace stepwell::server {
namespace {

// It refuses only what is wrong with the values. If it cannot take a push for any other reason it
// says nothing, since the lead, which the client turns to next, knows whether that matters.
class PartTarget final : public StepTarget {
 public:
  PartTarget(Follower& follower, v1::Session session)
      : follower_(follower), session_(std::move(session)) {}

  absl::StatusOr<std::unique_ptr<StagedValues>> BeginPush() override {
    const std::shared_ptr<Participant> part = follower_.Find(session_);
    return part ? part->BeginPush(session_) : nullptr;
  }

  absl::StatusOr<std::optional<Reading>> Push(v1::Push push, std::unique_ptr<StagedValues> values,
                                              Waiter& /*waiter*/) override {
    if (values) RETURN_IF_ERROR(values->Finish());
    if (values && values->rows().size() > 0) return InvalidArgument("send rows to shard 0 alone");
    RETURN_IF_ERROR(CheckPush(push, values && values->has_gradients()));
    const bool needed = values && !(push.skip() && values->empty());
    if (const auto part = follower_.Find(session_); part && needed) {
      part->Stage(session_, push.sequence(), std::move(values));
    }
    return std::optional<Reading>();
  }

  absl::StatusOr<Reading> Fetch(const std::string& claim) override {
    return follower_.Fetch(session_.model(), claim);
  }

 private:
  Follower& follower_;
  const v1::Session session_;
};

absl::Status CallTheLead(const ModelOptions& options) {
  return InvalidArgument("this is shard ", options.shard, "; make this call to ",
                         DescribeShard(options, 0));
}

absl::Status ServeClaim(Follower& follower, FrameStream& stream) {
  v1::PullRequest request;
  RETURN_IF_ERROR(ReadFirst(stream, request));
  if (request.claim().empty()) return CallTheLead(follower.context().options);
  return About(ModelOf(request), "", [&] {
    RETURN_IF_ERROR(CheckEncoding(request.encoding()));
    ASSIGN_OR_RETURN(Reading reading, follower.Fetch(ModelOf(request), request.claim()));
    return stream.Send(std::move(reading), request.encoding());
  }());
}

}  // namespace

void AddFollowerCalls(Service& service, Follower& follower, PeerLink& link) {
  Context& context = follower.context();
  service.AddStream({kClientCalls, "Step", Access::kWrite}, [&](FrameStream& stream) {
    return ServeSteps(stream, context, [&](const v1::Session& session) {
      return std::make_unique<PartTarget>(follower, session);
    });
  });
  service.AddStream({kClientCalls, "Pull", Access::kRead},
                    std::bind_front(ServeClaim, std::ref(follower)));
  for (const char* method :
       {"Open", "Upload", "Import", "Close", "Heartbeat", "Lookup", "WriteRows", "CreateCheckpoint",
        "ListCheckpoints", "DeleteCheckpoint", "Restore", "Delete"}) {
    service.AddStream({kClientCalls, method, Access::kRead},
                      [&](FrameStream& /*stream*/) { return CallTheLead(context.options); });
  }
  AddStatusCalls(service, context.options, &link,
                 [&](const std::string& /*model*/) { return context.Status(); });

  service.AddUnary<peer::GreetRequest>(
      {kPeerCalls, "Greet", Access::kPeer},
      [&](const peer::GreetRequest& request, Caller& /*caller*/) {
        return absl::StatusOr<peer::Greeting>(follower.Greet(request));
      });
  service.AddUnary<peer::Request>(
      {kPeerCalls, "Handle", Access::kPeer},
      [&](const peer::Request& request, Caller& /*caller*/) { return follower.Handle(request); });
}

}  // namespace stepwell::server
