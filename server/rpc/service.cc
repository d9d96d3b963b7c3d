#include "server/rpc/service.h"

#include <grpcpp/impl/codegen/proto_utils.h>
#include <grpcpp/impl/rpc_service_method.h>
#include <grpcpp/support/method_handler.h>
#include <grpcpp/support/sync_stream.h>

#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "proto/grpc_status.h"
#include "server/shard/limits.h"

namespace stepwell::server {

using grpc::ByteBuffer;
using grpc::internal::RpcMethod;
using grpc::internal::RpcServiceMethod;

Service::Service(Registry& registry, Observer& observer)
    : handlers_(registry, observer), observer_(observer) {
  AddStream("Open", &Handlers::Open);
  AddStream("Step", &Handlers::Step);
  AddStream("Pull", &Handlers::Pull);
  AddStream("Upload", &Handlers::Upload);
  AddUnary("Close", &Handlers::Close);
  AddUnary("GetStatus", &Handlers::GetStatus);
  AddUnary("CreateCheckpoint", &Handlers::CreateCheckpoint);
  AddUnary("ListCheckpoints", &Handlers::ListCheckpoints);
  AddUnary("DeleteCheckpoint", &Handlers::DeleteCheckpoint);
  AddUnary("Restore", &Handlers::Restore);
  AddUnary("Delete", &Handlers::Delete);
}

// On the wire, a call that streams one way is a two-way stream with one message the other way.
void Service::AddStream(const char* name, StreamHandler handler) {
  const auto serve = [handler](Service* self, grpc::ServerContext* context,
                               grpc::ServerReaderWriter<ByteBuffer, ByteBuffer>* raw) {
    FrameStream stream(
        *context, [raw](ByteBuffer& frame) { return raw->Read(&frame); },
        [raw](const ByteBuffer& frame) { return raw->Write(frame); }, self->draining_,
        self->observer_);
    return self->Admit([&] { return (self->handlers_.*handler)(stream); });
  };
  // gRPC takes ownership of both.
  AddMethod(new RpcServiceMethod(
      Path(name), RpcMethod::BIDI_STREAMING,
      new grpc::internal::BidiStreamingHandler<Service, ByteBuffer, ByteBuffer>(serve, this)));
}

template <typename Request, typename Response>
void Service::AddUnary(const char* name,
                       absl::StatusOr<Response> (Handlers::*handler)(const Request&)) {
  using Message = google::protobuf::MessageLite;
  const auto serve = [handler](Service* self, grpc::ServerContext* /*context*/,
                               const Request* request, Response* response) {
    return self->Admit([&]() -> absl::Status {
      ASSIGN_OR_RETURN(*response, (self->handlers_.*handler)(*request));
      return absl::OkStatus();
    });
  };
  AddMethod(new RpcServiceMethod(
      Path(name), RpcMethod::NORMAL_RPC,
      new grpc::internal::RpcMethodHandler<Service, Request, Response, Message, Message>(serve,
                                                                                         this)));
}

const char* Service::Path(const char* method) {
  return paths_.emplace_back(absl::StrCat("/stepwell.v1.ParameterServer/", method)).c_str();
}

grpc::Status Service::Admit(absl::FunctionRef<absl::Status()> call) {
  if (draining_) return ToGrpc(Unavailable("the server is stopping"));
  // Not ResourceExhausted, which would tell a client that is retrying a push that it was refused.
  const absl::Status status =
      ++calls_ <= kMaxCalls ? call()
                            : Unavailable("the server already has ", kMaxCalls, " calls under way");
  --calls_;
  return ToGrpc(status);
}

}  // namespace stepwell::server
