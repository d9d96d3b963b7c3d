#pragma once

#include <grpcpp/impl/service_type.h>

#include <atomic>
#include <cstddef>
#include <deque>
#include <functional>
#include <map>
#include <string>
#include <utility>

#include "server/replica/context.h"
#include "server/rpc/frame_stream.h"
#include "server/rpc/security.h"

namespace stepwell::server {

// The names of the services, to which a method's is appended.
inline constexpr const char* kClientCalls = "/stepwell.v1.ParameterServer/";
inline constexpr const char* kPeerCalls = "/stepwell.peer.Peer/";

struct Method {
  const char* service;
  const char* name;
  // Checked before anything is read. The handler checks the model, with Caller::Claim.
  Access access;
};

// Binds functions to gRPC's methods. The methods take messages as raw bytes, because generated code
// would copy every frame's data into a string, and parse a request before its token was checked.
// They are synchronous, with a thread for each call, because gRPC's callback threads take up to
// 100 ms to wake after a pause.
//
// gRPC's public API has raw methods only in its asynchronous and callback forms. So this class
// registers its methods as generated code does, with the handlers in grpc::internal.
class Service final : public grpc::Service {
 public:
  // A handler runs on many threads at once, and may block.
  using Handler = std::function<absl::Status(FrameStream&)>;

  // `tokens` and `peers` may be null. All three must outlive the service.
  Service(Context& context, Tokens* tokens, PeerCertificates* peers = nullptr);
  ~Service() override;

  const Traffic& traffic() const { return traffic_; }

  // Add all methods before the server starts.
  bool Has(const std::string& name) const { return routes_.contains(name); }
  void AddStream(const Method& method, Handler handler);
  // `answer(request, caller)` returns a StatusOr of the response.
  template <typename Request, typename Answer>
  void AddUnary(const Method& method, Answer answer);

  // Called with the status and the model of each call that fails, and returns the status to send.
  // It may block, for example to free memory so that the client can try again.
  using Remedy = std::function<absl::Status(const absl::Status&, const std::string&)>;
  void SetRemedy(Remedy remedy) { remedy_ = std::move(remedy); }

  // Serves one call on this thread: checks the caller, and runs the handler of the method `name`,
  // which must have been added. Every call that gRPC receives comes through here.
  absl::Status Serve(const std::string& name, grpc::ServerContext& call, FrameStream::RawRead read,
                     FrameStream::RawWrite write);

  // Refuses new calls and ends all waits.
  void Drain();
  // Drain calls `wake`, which must wake the waiting calls so that they notice.
  void OnDrain(std::function<void()> wake) { on_drain_ = std::move(wake); }

 private:
  struct Route {
    Access access = Access::kAdmin;
    Handler handler;
  };

  void AddRawUnary(const Method& method, Handler handler);
  const char* Path(const Method& method);
  absl::Status CheckAddressee(const grpc::ServerContext& call) const;

  Context& context_;
  Tokens* const tokens_;
  PeerCertificates* const peers_;
  Traffic traffic_;
  std::deque<std::string> paths_;        // gRPC keeps pointers into these.
  std::map<std::string, Route> routes_;  // By the method's name, which is unique among services.
  Remedy remedy_;
  std::function<void()> on_drain_;
  std::atomic<bool> draining_ = false;
  const int drain_alert_;  // An eventfd.
  std::atomic<size_t> calls_ = 0;
};

template <typename Request, typename Answer>
void Service::AddUnary(const Method& method, Answer answer) {
  AddRawUnary(method, [answer = std::move(answer)](FrameStream& stream) -> absl::Status {
    Request request;
    RETURN_IF_ERROR(stream.Read(request).status());
    ASSIGN_OR_RETURN(const auto response, answer(request, stream.caller()));
    return stream.Write(response);
  });
}

}  // namespace stepwell::server
