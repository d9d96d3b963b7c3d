#include "server/rpc/service.h"

#include <grpcpp/impl/rpc_service_method.h>
#include <grpcpp/support/method_handler.h>
#include <grpcpp/support/sync_stream.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/errors.h"
#include "proto/channel.h"
#include "proto/grpc_status.h"
#include "server/partition/limits.h"

namespace stepwell::server {
namespace {

std::string HeaderOf(const grpc::ServerContext& call, const char* name) {
  const auto found = call.client_metadata().find(name);
  if (found == call.client_metadata().end()) return "";
  return {found->second.data(), found->second.size()};
}

}  // namespace

using grpc::ByteBuffer;
using grpc::internal::RpcMethod;
using grpc::internal::RpcServiceMethod;

Service::Service(Context& context, Tokens* tokens, PeerCertificates* peers)
    : context_(context),
      tokens_(tokens),
      peers_(peers),
      traffic_(context.workspace.budget),
      drain_alert_(eventfd(0, EFD_CLOEXEC)) {}

Service::~Service() { close(drain_alert_); }

void Service::Drain() {
  draining_ = true;
  eventfd_write(drain_alert_, 1);
  if (on_drain_) on_drain_();
}

// On the wire, a call that streams one way is a two-way stream with one message the other way.
void Service::AddStream(const Method& method, Handler handler) {
  routes_[method.name] = {method.access, std::move(handler)};
  const auto serve = [name = std::string(method.name)](
                         Service* self, grpc::ServerContext* call,
                         grpc::ServerReaderWriter<ByteBuffer, ByteBuffer>* raw) {
    const auto read = [raw](ByteBuffer& frame) { return raw->Read(&frame); };
    const auto write = [raw](const ByteBuffer& frame) { return raw->Write(frame); };
    return ToGrpc(self->Serve(name, *call, read, write), *call);
  };
  // gRPC takes ownership of both.
  AddMethod(new RpcServiceMethod(
      Path(method), RpcMethod::BIDI_STREAMING,
      new grpc::internal::BidiStreamingHandler<Service, ByteBuffer, ByteBuffer>(serve, this)));
}

void Service::AddRawUnary(const Method& method, Handler handler) {
  routes_[method.name] = {method.access, std::move(handler)};
  const auto serve = [name = std::string(method.name)](Service* self, grpc::ServerContext* call,
                                                       const ByteBuffer* request,
                                                       ByteBuffer* response) {
    const auto read = [request](ByteBuffer& frame) { return (frame = *request).Valid(); };
    const auto write = [response](const ByteBuffer& frame) { return (*response = frame).Valid(); };
    return ToGrpc(self->Serve(name, *call, read, write), *call);
  };
  AddMethod(new RpcServiceMethod(
      Path(method), RpcMethod::NORMAL_RPC,
      new grpc::internal::RpcMethodHandler<Service, ByteBuffer, ByteBuffer>(serve, this)));
}

const char* Service::Path(const Method& method) {
  return paths_.emplace_back(absl::StrCat(method.service, method.name)).c_str();
}

absl::Status Service::CheckAddressee(const grpc::ServerContext& call) const {
  const std::string wanted = HeaderOf(call, kShardHeader);
  const std::string own = std::to_string(context_.options.shard);
  if (wanted.empty() || wanted == own) return absl::OkStatus();
  // Clients of the first release match the start of this message.
  return WithDetail(Unavailable("wrong server: this address leads to shard ", own),
                    v1::ErrorDetail::REASON_WRONG_SERVER);
}

absl::Status Service::Serve(const std::string& name, grpc::ServerContext& call,
                            FrameStream::RawRead read, FrameStream::RawWrite write) {
  const auto& [access, handler] = routes_.at(name);
  if (draining_) return Unavailable("the server is stopping");
  Caller caller(tokens_, HeaderOf(call, "authorization"), access);
  if (absl::Status refusal = caller.Check().status(); !refusal.ok()) {
    if (access == Access::kWrite) context_.observer.OnPushRefused(refusal.code());
    return refusal;
  }
  if (access == Access::kPeer && peers_ != nullptr) {
    RETURN_IF_ERROR(peers_->Check(call, context_.options.copies));
  }
  RETURN_IF_ERROR(CheckAddressee(call));

  FrameStream stream(call, caller, std::move(read), std::move(write), draining_, drain_alert_,
                     context_, traffic_);
  // Not ResourceExhausted, which would tell a client that is retrying a push that it was refused.
  absl::Status status = ++calls_ <= kMaxCalls
                            ? handler(stream)
                            : Unavailable("the server already has ", kMaxCalls, " calls under way");
  --calls_;
  // An error reveals state too, so it needs a current primary. A deposed one would tell a client
  // that has moved on to later steps that its data is lost.
  if (!status.ok() && !absl::IsUnavailable(status) && !absl::IsCancelled(status) &&
      access != Access::kPeer) {
    RETURN_IF_ERROR(context_.Confirm());
  }
  return status.ok() || !remedy_ ? status : remedy_(status, caller.model());
}

}  // namespace stepwell::server
