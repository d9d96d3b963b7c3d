// The calls that a lead serves, as does a server that is alone.

#include <functional>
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

absl::Status About(const v1::Session& session, const absl::Status& status) {
  return server::About(session.model(), session.worker(), status);
}

class ModelTarget final : public StepTarget {
 public:
  ModelTarget(std::shared_ptr<Model> model, v1::Session session)
      : model_(std::move(model)), session_(std::move(session)) {}

  absl::StatusOr<std::unique_ptr<StagedValues>> BeginPush() override {
    ASSIGN_OR_RETURN(const std::shared_ptr<Job> job, model_->job(/*repeating=*/true));
    return job->BeginPush(session_);
  }

  absl::StatusOr<std::optional<Reading>> Push(v1::Push push, std::unique_ptr<StagedValues> values,
                                              Waiter& waiter) override {
    ASSIGN_OR_RETURN(Reading reading,
                     model_->Push(session_, std::move(push), std::move(values), waiter));
    return std::optional(std::move(reading));
  }

  absl::StatusOr<Reading> Fetch(const std::string& /*claim*/) override {
    return InvalidArgument("this is the lead; send a claim to the other shards");
  }

 private:
  const std::shared_ptr<Model> model_;
  const v1::Session session_;
};

absl::StatusOr<Reading> Pull(Model& model, const v1::PullRequest& request, Waiter& waiter) {
  RETURN_IF_ERROR(CheckEncoding(request.encoding()));
  if (!request.checkpoint().empty()) return model.checkpoints().Read(request);
  ASSIGN_OR_RETURN(const std::shared_ptr<Job> job, model.job());
  return job->Pull(request, waiter);
}

template <typename Request>
absl::StatusOr<std::shared_ptr<Model>> FindModel(Catalog& catalog, const Request& request) {
  return request.has_session() ? catalog.Find(request.session()) : catalog.Find(request.model());
}

absl::StatusOr<Reading> FindRows(Catalog& catalog, const v1::LookupRequest& request,
                                 const RowQuery& query) {
  RETURN_IF_ERROR(catalog.context().Confirm());
  ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, FindModel(catalog, request));
  if (!request.checkpoint().empty()) return model->checkpoints().LookUp(request, query);
  ASSIGN_OR_RETURN(const std::shared_ptr<Job> job, model->job());
  return job->LookUp(request, query);
}

absl::Status ServeOpen(Catalog& catalog, FrameStream& stream) {
  v1::OpenRequest request;
  RETURN_IF_ERROR(ReadFirst(stream, request));
  v1::OpenResponse response;
  Waiter waiter = stream.MakeWaiter<v1::OpenResponse>();
  const auto receive = [&](StagedValues& values) {
    response.set_send_values(true);
    RETURN_IF_ERROR(stream.Write(response));
    return stream.StageAll(request, values);
  };
  const auto ask = [&]() -> absl::Status {
    response.mutable_waiting()->set_reason("the other workers");
    response.mutable_waiting()->set_wants_answer(true);
    RETURN_IF_ERROR(stream.Write(response));
    v1::OpenRequest answer;
    ASSIGN_OR_RETURN(const bool answered, stream.Read(answer));
    return answered ? absl::OkStatus() : Unavailable("the client did not answer");
  };
  auto opened = catalog.Open(request, waiter, receive, ask);
  RETURN_IF_ERROR(server::About(request.model(), request.worker(), opened.status()));
  *response.mutable_opened() = *std::move(opened);
  return stream.Write(response);
}

absl::Status ServeStep(Catalog& catalog, FrameStream& stream) {
  return ServeSteps(stream, catalog.context(),
                    [&](const v1::Session& session) -> absl::StatusOr<std::unique_ptr<StepTarget>> {
                      ASSIGN_OR_RETURN(std::shared_ptr<Model> model, catalog.Find(session));
                      return std::make_unique<ModelTarget>(std::move(model), session);
                    });
}

absl::Status ServePull(Catalog& catalog, FrameStream& stream) {
  v1::PullRequest request;
  RETURN_IF_ERROR(ReadFirst(stream, request));
  RETURN_IF_ERROR(catalog.context().Confirm());
  Waiter waiter = stream.MakeWaiter<v1::Update>();
  const auto find = [&] {
    if (request.has_session()) return catalog.Find(request.session());
    return request.wait() ? catalog.Await(request.model(), waiter) : catalog.Find(request.model());
  };
  const absl::Status status = [&] {
    ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, find());
    ASSIGN_OR_RETURN(Reading reading, Pull(*model, request, waiter));
    return stream.Send(std::move(reading), request.encoding());
  }();
  return request.has_session() ? About(request.session(), status)
                               : server::About(request.model(), "", status);
}

absl::Status ServeLookup(Catalog& catalog, FrameStream& stream) {
  return ServeLookups(stream, catalog.context().workspace,
                      std::bind_front(FindRows, std::ref(catalog)));
}

absl::Status ServeWriteRows(Catalog& catalog, FrameStream& stream) {
  v1::WriteRowsRequest request;
  RETURN_IF_ERROR(ReadFirst(stream, request));
  const v1::Session* const session = request.has_session() ? &request.session() : nullptr;
  const absl::Status status = [&] {
    ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, FindModel(catalog, request));
    if (request.changes().empty()) {
      return model->WriteRows(
          session, [&](StagedValues& values) { return stream.StageAll(request, values); });
    }
    if (!request.slices().empty()) return InvalidArgument("change tables or write rows, not both");
    ASSIGN_OR_RETURN(const std::shared_ptr<Job> job, model->JobWithRoom());
    return job->ChangeTables(session, request.changes());
  }();
  RETURN_IF_ERROR(server::About(ModelOf(request), request.session().worker(), status));
  return stream.Write(v1::WriteRowsResponse());
}

absl::Status ServeUpload(Catalog& catalog, FrameStream& stream) {
  v1::UploadRequest request;
  RETURN_IF_ERROR(ReadFirst(stream, request));
  const absl::Status status = [&] {
    ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, catalog.Find(request.session()));
    const auto receive = [&](StagedValues& values) { return stream.StageAll(request, values); };
    const bool contents = !request.attachments().empty();
    ASSIGN_OR_RETURN(const std::shared_ptr<Job> job, model->JobWithRoom(/*repeating=*/contents));
    if (contents) return job->UploadContents(request, receive);
    ASSIGN_OR_RETURN(const TensorListRef tensors, TensorList::FromClient(request.tensors()));
    return job->Upload(request.session(), tensors, receive, request.groups());
  }();
  RETURN_IF_ERROR(About(request.session(), status));
  return stream.Write(v1::UploadResponse());
}

// Reads to the end of the call. A retry's handler returns early, without reading its values.
absl::Status DiscardRest(FrameStream& stream, google::protobuf::MessageLite& scratch) {
  for (bool more = true; more;) {
    ASSIGN_OR_RETURN(more, stream.Read(scratch));
  }
  return absl::OkStatus();
}

absl::Status ServeImport(Catalog& catalog, FrameStream& stream) {
  v1::ImportRequest request;
  RETURN_IF_ERROR(ReadFirst(stream, request));
  const absl::Status status = catalog.Import(
      request, [&](StagedValues& values) { return stream.StageAll(request, values); });
  RETURN_IF_ERROR(server::About(request.model(), "", status));
  RETURN_IF_ERROR(DiscardRest(stream, request));
  return stream.Write(v1::ImportResponse());
}

absl::Status ServePublish(Catalog& catalog, FrameStream& stream) {
  v1::PublishRequest request;
  RETURN_IF_ERROR(ReadFirst(stream, request));
  Waiter waiter = stream.MakeWaiter<v1::PublishResponse>();
  const absl::StatusOr<uint64_t> version = catalog.Publish(
      request, [&](StagedValues& values) { return stream.StageAll(request, values); }, waiter);
  RETURN_IF_ERROR(server::About(request.model(), "", version.status()));
  RETURN_IF_ERROR(DiscardRest(stream, request));
  v1::PublishResponse response;
  response.set_version(*version);
  return stream.Write(response);
}

// Adds a call that `act` answers, given the model that its request names.
template <typename Request, typename Act>
void AddModelCall(Service& service, Catalog& catalog, const char* method, Access access, Act act) {
  service.AddUnary<Request>(
      {kClientCalls, method, access}, [&catalog, act](const Request& request, Caller& caller) {
        const absl::Status allowed = caller.Claim(request.model());
        const auto model = allowed.ok() ? catalog.Find(request.model()) : allowed;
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

absl::Status ServeClose(Catalog& catalog, FrameStream& stream) {
  v1::CloseRequest request;
  RETURN_IF_ERROR(ReadFirst(stream, request));
  const absl::Status status = [&] {
    ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, catalog.Find(request.session()));
    ASSIGN_OR_RETURN(const std::shared_ptr<Job> job, model->job(/*repeating=*/true));
    return job->Close(request.session());
  }();
  RETURN_IF_ERROR(About(request.session(), status));
  return stream.Write(v1::CloseResponse());
}

absl::Status ServeHeartbeat(Catalog& catalog, FrameStream& stream) {
  v1::HeartbeatRequest request;
  RETURN_IF_ERROR(ReadFirst(stream, request));
  const v1::Session& session = request.session();
  const auto model = catalog.Find(session);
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

void AddRecordCalls(Service& service, Catalog& catalog) {
  AddModelCall<v1::CreateCheckpointRequest>(
      service, catalog, "CreateCheckpoint", Access::kWrite, [](Model& model, const auto& request) {
        return model.CreateCheckpoint(request.name(), request.request_id());
      });
  AddModelCall<v1::ListCheckpointsRequest>(
      service, catalog, "ListCheckpoints", Access::kRead,
      [&catalog](Model& model,
                 const auto& /*request*/) -> absl::StatusOr<v1::ListCheckpointsResponse> {
        RETURN_IF_ERROR(catalog.context().Confirm());
        v1::ListCheckpointsResponse response;
        for (const stored::CheckpointEntry& each : model.checkpoints().List()) {
          *response.add_checkpoints() = each.checkpoint();
        }
        return response;
      });
  AddModelCall<v1::DeleteCheckpointRequest>(
      service, catalog, "DeleteCheckpoint", Access::kAdmin, [](Model& model, const auto& request) {
        return EmptyUnless<v1::DeleteCheckpointResponse>(
            model.DeleteCheckpoint(request.name(), request.created_unix_micros()));
      });
  AddModelCall<v1::RestoreRequest>(service, catalog, "Restore", Access::kAdmin,
                                   [](Model& model, const auto& request) {
                                     return model.Restore(request.name(), request.request_id());
                                   });
  AddModelCall<v1::PurgeRequest>(
      service, catalog, "Purge", Access::kAdmin,
      [](Model& model, const auto& request) { return model.Purge(request.delete_checkpoints()); });
  AddModelCall<v1::DeleteRequest>(service, catalog, "Delete", Access::kAdmin,
                                  [&catalog](Model& /*model*/, const auto& request) {
                                    return EmptyUnless<v1::DeleteResponse>(catalog.Delete(request));
                                  });
}

}  // namespace

void AddLeadCalls(Service& service, Catalog& catalog, PeerLink* link) {
  const auto add_stream = [&](const char* method, Access access, auto serve) {
    service.AddStream({kClientCalls, method, access}, std::bind_front(serve, std::ref(catalog)));
  };
  add_stream("Open", Access::kWrite, ServeOpen);
  add_stream("Step", Access::kWrite, ServeStep);
  add_stream("Pull", Access::kRead, ServePull);
  add_stream("Lookup", Access::kRead, ServeLookup);
  add_stream("WriteRows", Access::kWrite, ServeWriteRows);
  add_stream("Upload", Access::kWrite, ServeUpload);
  add_stream("Import", Access::kWrite, ServeImport);
  add_stream("Publish", Access::kWrite, ServePublish);
  add_stream("Close", Access::kWrite, ServeClose);
  add_stream("Heartbeat", Access::kWrite, ServeHeartbeat);
  service.OnDrain([&catalog] { catalog.WakeWaiters(); });
  AddRecordCalls(service, catalog);
  service.SetRemedy(std::bind_front(&Catalog::MakeRoom, std::ref(catalog)));

  const Context& context = catalog.context();
  AddStatusCalls(service, context.options, link,
                 [&](const std::string& model) { return catalog.Status(model); });
  if (link == nullptr) return;
  service.AddUnary<peer::GreetRequest>({kPeerCalls, "Greet", Access::kPeer},
                                       [&](const peer::GreetRequest& request, Caller& /*caller*/) {
                                         absl::StatusOr<peer::Greeting> greeting =
                                             Introduce(context.volume.label(), context.options);
                                         if (request.has_status())
                                           *greeting->mutable_status() =
                                               catalog.Status(request.status().model());
                                         return greeting;
                                       });
}

}  // namespace stepwell::server
