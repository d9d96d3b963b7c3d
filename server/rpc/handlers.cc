#include "server/rpc/handlers.h"

#include <memory>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/rpc/step_stream.h"

namespace stepwell::server {
namespace {

absl::Status About(const std::string& model, const std::string& worker,
                   const absl::Status& status) {
  if (status.ok()) return status;
  return Annotate(status, "model ", Quoted(model),
                  worker.empty() ? "" : ", worker " + Quoted(worker));
}

absl::Status About(const v1::Session& session, const absl::Status& status) {
  return About(session.model(), session.worker(), status);
}

// Runs `call` on a model, which is named in any error.
template <typename Response, typename Call>
absl::StatusOr<Response> OnModel(const Registry& registry, const std::string& name, Call call) {
  const auto model = registry.Find(name);
  RETURN_IF_ERROR(About(name, "", model.status()));
  absl::StatusOr<Response> response = call(**model);
  RETURN_IF_ERROR(About(name, "", response.status()));
  return response;
}

absl::Status ReadFirst(FrameStream& stream, google::protobuf::MessageLite& request) {
  ASSIGN_OR_RETURN(const bool sent, stream.Read(request));
  return sent ? absl::OkStatus() : InvalidArgument("the call has no ", request.GetTypeName());
}

}  // namespace

absl::Status Handlers::Open(FrameStream& stream) {
  v1::OpenRequest request;
  RETURN_IF_ERROR(ReadFirst(stream, request));
  v1::OpenResponse response;
  Waiter waiter = stream.MakeWaiter<v1::OpenResponse>();
  auto opened = registry_.Open(request, waiter, [&](StagedValues& values) {
    response.set_send_values(true);
    RETURN_IF_ERROR(stream.Write(response));
    return stream.StageAll(request, values);
  });
  RETURN_IF_ERROR(About(request.model(), request.worker(), opened.status()));
  *response.mutable_opened() = *std::move(opened);
  return stream.Write(response);
}

absl::Status Handlers::Step(FrameStream& stream) {
  v1::StepRequest frame;
  ASSIGN_OR_RETURN(const bool sent, stream.Read(frame));
  if (!sent) return absl::OkStatus();
  const v1::Session session = frame.session();
  const auto model = registry_.Find(session);
  const absl::Status status =
      model.ok() ? StepStream(stream, **model, session, registry_.workspace()).Serve(frame)
                 : model.status();
  if (!status.ok() && !absl::IsCancelled(status) && !absl::IsUnavailable(status)) {
    observer_.OnPushRefused(status.code());
  }
  return About(session, status);
}

absl::Status Handlers::Pull(FrameStream& stream) {
  v1::PullRequest request;
  RETURN_IF_ERROR(ReadFirst(stream, request));
  const absl::Status status = ServePull(stream, request);
  return request.has_session() ? About(request.session(), status)
                               : About(request.model(), "", status);
}

absl::Status Handlers::ServePull(FrameStream& stream, const v1::PullRequest& request) {
  Waiter waiter = stream.MakeWaiter<v1::Update>();
  const auto find = [&] {
    if (request.has_session()) return registry_.Find(request.session());
    return request.wait() ? registry_.Await(request.model(), waiter)
                          : registry_.Find(request.model());
  };
  ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, find());
  ASSIGN_OR_RETURN(Reading reading, model->Pull(request, waiter));
  return stream.Send(std::move(reading), request.encoding());
}

absl::Status Handlers::Upload(FrameStream& stream) {
  v1::UploadRequest request;
  RETURN_IF_ERROR(ReadFirst(stream, request));
  RETURN_IF_ERROR(About(request.session(), ServeUpload(stream, request)));
  return stream.Write(v1::UploadResponse());
}

absl::Status Handlers::ServeUpload(FrameStream& stream, const v1::UploadRequest& request) {
  ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, registry_.Find(request.session()));
  ASSIGN_OR_RETURN(const TensorListRef tensors, TensorList::Create(request.tensors()));
  return model->Upload(request.session(), tensors,
                       [&](StagedValues& values) { return stream.StageAll(request, values); });
}

absl::StatusOr<v1::CloseResponse> Handlers::Close(const v1::CloseRequest& request) {
  const auto model = registry_.Find(request.session());
  RETURN_IF_ERROR(
      About(request.session(), model.ok() ? (*model)->Close(request.session()) : model.status()));
  return v1::CloseResponse();
}

absl::StatusOr<v1::GetStatusResponse> Handlers::GetStatus(const v1::GetStatusRequest& request) {
  v1::GetStatusResponse status = registry_.Status(request.model());
  if (!request.model().empty() && status.models().empty()) {
    return About(request.model(), "", NotFound("there is no such model"));
  }
  return status;
}

absl::StatusOr<v1::Checkpoint> Handlers::CreateCheckpoint(
    const v1::CreateCheckpointRequest& request) {
  return OnModel<v1::Checkpoint>(registry_, request.model(), [&](Model& model) {
    return model.CreateCheckpoint(request.name(), request.request_id());
  });
}

absl::StatusOr<v1::ListCheckpointsResponse> Handlers::ListCheckpoints(
    const v1::ListCheckpointsRequest& request) {
  ASSIGN_OR_RETURN(const auto checkpoints, OnModel<std::vector<v1::Checkpoint>>(
                                               registry_, request.model(), [](Model& model) {
                                                 return model.ListCheckpoints();
                                               }));
  v1::ListCheckpointsResponse response;
  *response.mutable_checkpoints() = {checkpoints.begin(), checkpoints.end()};
  return response;
}

absl::StatusOr<v1::DeleteCheckpointResponse> Handlers::DeleteCheckpoint(
    const v1::DeleteCheckpointRequest& request) {
  const auto model = registry_.Find(request.model());
  RETURN_IF_ERROR(About(request.model(), "",
                        model.ok() ? (*model)->DeleteCheckpoint(request.name()) : model.status()));
  return v1::DeleteCheckpointResponse();
}

absl::StatusOr<v1::RestoreResponse> Handlers::Restore(const v1::RestoreRequest& request) {
  return OnModel<v1::RestoreResponse>(registry_, request.model(), [&](Model& model) {
    return model.Restore(request.name(), request.request_id());
  });
}

absl::StatusOr<v1::DeleteResponse> Handlers::Delete(const v1::DeleteRequest& request) {
  RETURN_IF_ERROR(About(request.model(), "", registry_.Delete(request.model())));
  return v1::DeleteResponse();
}

}  // namespace stepwell::server
