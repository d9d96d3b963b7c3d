// The calls that a lead serves, as does a server that is alone.

#include <functional>
#include <memory>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "server/model/membership.h"
#include "server/rpc/calls.h"

namespace stepwell::server {
namespace {

absl::Status About(const v1::Session& session, const absl::Status& status) {
  return server::About(session.model(), session.worker(), status);
}

class ModelTarget final : public StepTarget {
 public:
  ModelTarget(std::shared_ptr<Model> model, v1::Session session)
      : model_(std::move(model)), session_(std::move(session)) {}

  absl::StatusOr<std::unique_ptr<StagedValues>> BeginPush() override {
    return model_->BeginPush(session_);
  }

  absl::StatusOr<std::optional<Reading>> Push(v1::Push push, std::unique_ptr<StagedValues> values,
                                              Waiter& waiter) override {
    ASSIGN_OR_RETURN(Reading reading,
                     model_->Push(session_, std::move(push), std::move(values), waiter));
    return std::optional(std::move(reading));
  }

  absl::StatusOr<Reading> Fetch(const std::string& /*claim*/) override {
    return InvalidArgument("a claim is for the other shards");
  }

 private:
  const std::shared_ptr<Model> model_;
  const v1::Session session_;
};

absl::Status ServeOpen(Registry& registry, FrameStream& stream) {
  v1::OpenRequest request;
  RETURN_IF_ERROR(ReadFirst(stream, request));
  v1::OpenResponse response;
  Waiter waiter = stream.MakeWaiter<v1::OpenResponse>();
  auto opened = registry.Open(request, waiter, [&](StagedValues& values) {
    response.set_send_values(true);
    RETURN_IF_ERROR(stream.Write(response));
    return stream.StageAll(request, values);
  });
  RETURN_IF_ERROR(server::About(request.model(), request.worker(), opened.status()));
  *response.mutable_opened() = *std::move(opened);
  return stream.Write(response);
}

absl::Status ServeStep(Registry& registry, FrameStream& stream) {
  return ServeSteps(stream, registry.context(),
                    [&](const v1::Session& session) -> absl::StatusOr<std::unique_ptr<StepTarget>> {
                      ASSIGN_OR_RETURN(std::shared_ptr<Model> model, registry.Find(session));
                      return std::make_unique<ModelTarget>(std::move(model), session);
                    });
}

absl::Status ServePull(Registry& registry, FrameStream& stream) {
  v1::PullRequest request;
  RETURN_IF_ERROR(ReadFirst(stream, request));
  Waiter waiter = stream.MakeWaiter<v1::Update>();
  const auto find = [&] {
    if (request.has_session()) return registry.Find(request.session());
    return request.wait() ? registry.Await(request.model(), waiter)
                          : registry.Find(request.model());
  };
  const absl::Status status = [&] {
    ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, find());
    ASSIGN_OR_RETURN(Reading reading, model->Pull(request, waiter));
    return stream.Send(std::move(reading), request.encoding());
  }();
  return request.has_session() ? About(request.session(), status)
                               : server::About(request.model(), "", status);
}

absl::Status ServeLookups(Registry& registry, FrameStream& stream) {
  v1::LookupRequest frame;
  RETURN_IF_ERROR(ReadFirst(stream, frame));
  v1::LookupRequest request = frame;
  request.clear_slices();
  const auto serve = [&]() -> absl::Status {
    MemoryBudget& budget = registry.context().workspace.budget;
    RowQuery query(budget);
    for (bool more = true; more;) {
      RETURN_IF_ERROR(query.Add(frame.slices(), stream.payload()));
      if (frame.last()) {
        request.set_records(frame.records());
        *request.mutable_encoding() = frame.encoding();
        ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, request.has_session()
                                                                 ? registry.Find(request.session())
                                                                 : registry.Find(request.model()));
        ASSIGN_OR_RETURN(Reading reading,
                         model->LookUp(request, std::exchange(query, RowQuery(budget))));
        RETURN_IF_ERROR(stream.Send(std::move(reading), request.encoding()));
      }
      ASSIGN_OR_RETURN(more, stream.Read(frame));
    }
    return absl::OkStatus();
  };
  return server::About(ModelOf(request), request.session().worker(), serve());
}

absl::Status ServeWriteRows(Registry& registry, FrameStream& stream) {
  v1::WriteRowsRequest request;
  RETURN_IF_ERROR(ReadFirst(stream, request));
  const absl::Status status = [&] {
    ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, registry.Find(request.session()));
    return model->WriteRows(request.session(),
                            [&](StagedValues& values) { return stream.StageAll(request, values); });
  }();
  RETURN_IF_ERROR(About(request.session(), status));
  return stream.Write(v1::WriteRowsResponse());
}

absl::Status ServeUpload(Registry& registry, FrameStream& stream) {
  v1::UploadRequest request;
  RETURN_IF_ERROR(ReadFirst(stream, request));
  const absl::Status status = [&] {
    ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, registry.Find(request.session()));
    const auto receive = [&](StagedValues& values) { return stream.StageAll(request, values); };
    if (!request.attachments().empty()) return model->UploadContents(request, receive);
    ASSIGN_OR_RETURN(const TensorListRef tensors, TensorList::FromClient(request.tensors()));
    return model->Upload(request.session(), tensors, receive);
  }();
  RETURN_IF_ERROR(About(request.session(), status));
  return stream.Write(v1::UploadResponse());
}

absl::Status ServeImport(Registry& registry, FrameStream& stream) {
  v1::ImportRequest request;
  RETURN_IF_ERROR(ReadFirst(stream, request));
  const absl::Status status = registry.Import(
      request, [&](StagedValues& values) { return stream.StageAll(request, values); });
  RETURN_IF_ERROR(server::About(request.model(), "", status));
  for (bool more = true; more;) {  // A retry sends values that are not needed.
    ASSIGN_OR_RETURN(more, stream.Read(request));
  }
  return stream.Write(v1::ImportResponse());
}

// Adds a call that `act` answers, given the model that its request names.
template <typename Request, typename Act>
void AddModelCall(Service& service, Registry& registry, const char* method, Access access,
                  Act act) {
  service.AddUnary<Request>(
      {kClientCalls, method, access}, [&registry, act](const Request& request, Caller& caller) {
        const absl::Status allowed = caller.Claim(request.model());
        const auto model = allowed.ok() ? registry.Find(request.model()) : allowed;
        auto response = model.ok() ? act(**model, request) : model.status();
        if (!response.ok()) response = server::About(request.model(), "", response.status());
        return response;
      });
}

template <typename Response>
absl::StatusOr<Response> EmptyUnless(const absl::Status& status) {
  RETURN_IF_ERROR(status);
  return Response();
}

absl::Status ServeClose(Registry& registry, FrameStream& stream) {
  v1::CloseRequest request;
  RETURN_IF_ERROR(ReadFirst(stream, request));
  const auto model = registry.Find(request.session());
  RETURN_IF_ERROR(
      About(request.session(), model.ok() ? (*model)->Close(request.session()) : model.status()));
  return stream.Write(v1::CloseResponse());
}

absl::Status ServeHeartbeat(Registry& registry, FrameStream& stream) {
  v1::HeartbeatRequest request;
  RETURN_IF_ERROR(ReadFirst(stream, request));
  const v1::Session& session = request.session();
  const auto model = registry.Find(session);
  RETURN_IF_ERROR(About(session, model.status()));
  v1::HeartbeatResponse response;
  if (request.hold()) {
    stream.CarryNoFrames();
    ASSIGN_OR_RETURN(const bool current,
                     (*model)->presence().Hold(session, [&] { return stream.CheckOpen(); }));
    response.set_ended(!current);
  } else {
    (*model)->presence().Hear(session);
  }
  return stream.Write(response);
}

void AddRecordCalls(Service& service, Registry& registry) {
  AddModelCall<v1::CreateCheckpointRequest>(
      service, registry, "CreateCheckpoint", Access::kWrite, [](Model& model, const auto& request) {
        return model.CreateCheckpoint(request.name(), request.request_id());
      });
  AddModelCall<v1::ListCheckpointsRequest>(
      service, registry, "ListCheckpoints", Access::kRead,
      [](Model& model, const auto& /*request*/) -> absl::StatusOr<v1::ListCheckpointsResponse> {
        ASSIGN_OR_RETURN(const std::vector<v1::Checkpoint> checkpoints, model.ListCheckpoints());
        v1::ListCheckpointsResponse response;
        *response.mutable_checkpoints() = {checkpoints.begin(), checkpoints.end()};
        return response;
      });
  AddModelCall<v1::DeleteCheckpointRequest>(
      service, registry, "DeleteCheckpoint", Access::kAdmin, [](Model& model, const auto& request) {
        return EmptyUnless<v1::DeleteCheckpointResponse>(
            model.DeleteCheckpoint(request.name(), request.created_unix_micros()));
      });
  AddModelCall<v1::RestoreRequest>(service, registry, "Restore", Access::kAdmin,
                                   [](Model& model, const auto& request) {
                                     return model.Restore(request.name(), request.request_id());
                                   });
  AddModelCall<v1::DeleteRequest>(
      service, registry, "Delete", Access::kAdmin,
      [&registry](Model& /*model*/, const auto& request) {
        return EmptyUnless<v1::DeleteResponse>(registry.Delete(request));
      });
}

}  // namespace

void AddLeadCalls(Service& service, Registry& registry, ShardLink* link) {
  const auto add_stream = [&](const char* method, Access access, auto serve) {
    service.AddStream({kClientCalls, method, access}, std::bind_front(serve, std::ref(registry)));
  };
  add_stream("Open", Access::kWrite, ServeOpen);
  add_stream("Step", Access::kWrite, ServeStep);
  add_stream("Pull", Access::kRead, ServePull);
  add_stream("Lookup", Access::kRead, ServeLookups);
  add_stream("WriteRows", Access::kWrite, ServeWriteRows);
  add_stream("Upload", Access::kWrite, ServeUpload);
  add_stream("Import", Access::kWrite, ServeImport);
  add_stream("Close", Access::kWrite, ServeClose);
  add_stream("Heartbeat", Access::kWrite, ServeHeartbeat);
  service.OnDrain([&registry] { registry.AnswerHeartbeats(); });
  AddRecordCalls(service, registry);
  service.SetRemedy(std::bind_front(&Registry::MakeRoom, std::ref(registry)));

  const Context& context = registry.context();
  AddStatusCalls(service, context.options, link,
                 [&](const std::string& model) { return registry.Status(model); });
  if (link == nullptr) return;
  service.AddUnary<peer::GreetRequest>({kPeerCalls, "Greet", Access::kPeer},
                                       [&](const peer::GreetRequest& request, Caller& /*caller*/) {
                                         absl::StatusOr<peer::Greeting> greeting =
                                             Introduce(context.volume.label(), context.options);
                                         if (request.has_status())
                                           *greeting->mutable_status() =
                                               registry.Status(request.status().model());
                                         return greeting;
                                       });
}

}  // namespace stepwell::server
