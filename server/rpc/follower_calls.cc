// The calls that a follower serves.

#include <memory>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "server/commit/membership.h"
#include "server/job/requests.h"
#include "server/rpc/calls.h"
#include "server/rpc/lookup_stream.h"

namespace stepwell::server {
namespace {

// Stages a follower's part of each push. It refuses only values that are invalid. If it cannot take
// a push for another reason, it drops the push silently: the client calls the lead next, and only
// the lead knows whether that matters.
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
    RETURN_IF_ERROR(CheckPush(push, values && values->has_gradients()));
    const bool needed = values && !(push.skip() && values->empty());
    const std::shared_ptr<Participant> part = follower_.Find(session_);
    ahead_.reset();
    if (part && values && push.answer_ahead()) {
      ahead_.emplace(Participant::Ahead{.sequence = push.sequence(), .pins = part->pins()});
      ahead_->claim.set_held_step(push.held().step());
      ahead_->claim.set_held_tensors(push.held().tensors());
      AskForDeltas(push.encoding(), ahead_->claim);
      for (const uint32_t tensor : values->Valued()) ahead_->claim.add_resend(tensor);
    }
    if (part && needed) part->Stage(session_, push.sequence(), std::move(values));
    return std::optional<Reading>();
  }

  absl::StatusOr<Reading> AnswerAhead(absl::FunctionRef<absl::Status()> check_open) override {
    const std::shared_ptr<Participant> part = follower_.Find(session_);
    if (!part || !ahead_) return Reading();
    return part->AnswerAhead(session_, *ahead_, check_open);
  }

  absl::StatusOr<Reading> Fetch(const std::string& claim) override {
    return follower_.Fetch(session_.model(), claim);
  }

 private:
  Follower& follower_;
  const v1::Session session_;
  std::optional<Participant::Ahead> ahead_;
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

absl::StatusOr<Reading> LookUp(Follower& follower, const v1::LookupRequest& request,
                               const RowQuery& query) {
  if (!request.direct() || !request.checkpoint().empty()) {
    return CallTheLead(follower.context().options);
  }
  RETURN_IF_ERROR(follower.context().Confirm());
  const std::shared_ptr<Participant> part = follower.Find(ModelOf(request));
  if (!part) return Unavailable("this shard has not loaded the model");
  return part->LookUp(request, query);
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
  service.AddStream({kClientCalls, "Lookup", Access::kRead}, [&](FrameStream& stream) {
    return ServeLookups(stream, context.workspace, std::bind_front(LookUp, std::ref(follower)));
  });
  for (const char* method : {"Open", "Upload", "Import", "Publish", "Close", "Heartbeat", "Purge",
                             "WriteRows", "CreateCheckpoint", "ListCheckpoints", "DeleteCheckpoint",
                             "Restore", "Delete", "CreateBackup", "ListBackups"}) {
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
