#pragma once

#include <grpcpp/impl/codegen/proto_utils.h>
#include <grpcpp/impl/rpc_service_method.h>
#include <grpcpp/impl/service_type.h>
#include <grpcpp/support/method_handler.h>

#include <atomic>
#include <cstddef>
#include <deque>
#include <functional>
#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "server/model/context.h"
#include "server/rpc/frame_stream.h"

namespace stepwell::server {

// The names of the two services, to which a method's is appended.
inline constexpr const char* kClientCalls = "/stepwell.v1.ParameterServer/";
inline constexpr const char* kPeerCalls = "/stepwell.peer.Peer/";

// Binds functions to gRPC's methods. Generated code would parse every frame's data into a string;
// these methods take the bytes as they came. They are synchronous, a thread for each call, because
// gRPC's callback threads take up to 100 ms to wake after a pause.
class Service final : public grpc::Service {
 public:
  explicit Service(Context& context) : context_(context) {}

  // Before the server starts. A handler runs on many threads at once, and may block.
  void AddStream(const char* service, const char* method,
                 std::function<absl::Status(FrameStream&)> handler);
  template <typename Request, typename Handler>
  void AddUnary(const char* service, const char* method, Handler handler);

  // Refuses new calls and ends all waits.
  void Drain() { draining_ = true; }

 private:
  const char* Path(const char* service, const char* method);
  absl::Status CheckAddressee(const grpc::ServerContext& call) const;
  grpc::Status Admit(const grpc::ServerContext& call, absl::FunctionRef<absl::Status()> serve);

  Context& context_;
  std::deque<std::string> paths_;  // gRPC keeps pointers into these.
  std::atomic<bool> draining_ = false;
  std::atomic<size_t> calls_ = 0;
};

template <typename Request, typename Handler>
void Service::AddUnary(const char* service, const char* method, Handler handler) {
  using Message = google::protobuf::MessageLite;
  using Response = typename std::invoke_result_t<Handler, const Request&>::value_type;
  const auto serve = [handler](Service* self, grpc::ServerContext* call, const Request* request,
                               Response* response) {
    return self->Admit(*call, [&]() -> absl::Status {
      ASSIGN_OR_RETURN(*response, handler(*request));
      return absl::OkStatus();
    });
  };
  // gRPC takes ownership of both.
  AddMethod(new grpc::internal::RpcServiceMethod(
      Path(service, method), grpc::internal::RpcMethod::NORMAL_RPC,
      new grpc::internal::RpcMethodHandler<Service, Request, Response, Message, Message>(serve,
                                                                                         this)));
}

}  // namespace stepwell::server
