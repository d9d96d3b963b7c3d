#include "server/rpc/service.h"

#include <grpcpp/support/sync_stream.h>

#include "base/errors.h"
#include "proto/channel.h"
#include "proto/grpc_status.h"
#include "server/shard/limits.h"

namespace stepwell::server {

// On the wire, a call that streams one way is a two-way stream with one message the other way.
void Service::AddStream(const char* service, const char* method,
                        std::function<absl::Status(FrameStream&)> handler) {
  using grpc::ByteBuffer;
  const auto serve = [handler = std::move(handler)](
                         Service* self, grpc::ServerContext* call,
                         grpc::ServerReaderWriter<ByteBuffer, ByteBuffer>* raw) {
    FrameStream stream(
        *call, [raw](ByteBuffer& frame) { return raw->Read(&frame); },
        [raw](const ByteBuffer& frame) { return raw->Write(frame); }, self->draining_,
        self->context_.observer);
    return self->Admit(*call, [&] { return handler(stream); });
  };
  // gRPC takes ownership of both.
  AddMethod(new grpc::internal::RpcServiceMethod(
      Path(service, method), grpc::internal::RpcMethod::BIDI_STREAMING,
      new grpc::internal::BidiStreamingHandler<Service, ByteBuffer, ByteBuffer>(serve, this)));
}

const char* Service::Path(const char* service, const char* method) {
  return paths_.emplace_back(absl::StrCat(service, method)).c_str();
}

absl::Status Service::CheckAddressee(const grpc::ServerContext& call) const {
  const auto wanted = call.client_metadata().find(kShardHeader);
  const std::string own = std::to_string(context_.options.shard);
  if (wanted == call.client_metadata().end() || wanted->second == own) return absl::OkStatus();
  return Unavailable(kWrongServer, ": this address leads to shard ", own);
}

grpc::Status Service::Admit(const grpc::ServerContext& call,
                            absl::FunctionRef<absl::Status()> serve) {
  if (draining_) return ToGrpc(Unavailable("the server is stopping"));
  if (const absl::Status status = CheckAddressee(call); !status.ok()) return ToGrpc(status);
  // Not ResourceExhausted, which would tell a client that is retrying a push that it was refused.
  const absl::Status status =
      ++calls_ <= kMaxCalls ? serve()
                            : Unavailable("the server already has ", kMaxCalls, " calls under way");
  --calls_;
  return ToGrpc(status);
}

}  // namespace stepwell::server
