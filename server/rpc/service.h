#pragma once

#include <grpcpp/impl/service_type.h>

#include <atomic>
#include <cstddef>
#include <deque>
#include <string>

#include "absl/functional/function_ref.h"
#include "server/rpc/handlers.h"

namespace stepwell::server {

// Binds Handlers to the methods of stepwell.v1.ParameterServer. Generated code would parse every
// frame's data into a string; these methods take the bytes as they came. They are synchronous, a
// thread for each call, because gRPC's callback threads take up to 100 ms to wake after a pause.
class Service final : public grpc::Service {
 public:
  Service(Registry& registry, Observer& observer);

  // Refuses new calls and ends all waits.
  void Drain() { draining_ = true; }

 private:
  using StreamHandler = absl::Status (Handlers::*)(FrameStream&);

  void AddStream(const char* name, StreamHandler handler);
  template <typename Request, typename Response>
  void AddUnary(const char* name, absl::StatusOr<Response> (Handlers::*handler)(const Request&));
  const char* Path(const char* method);
  grpc::Status Admit(absl::FunctionRef<absl::Status()> call);

  Handlers handlers_;
  Observer& observer_;
  std::deque<std::string> paths_;  // gRPC keeps pointers into these.
  std::atomic<bool> draining_ = false;
  std::atomic<size_t> calls_ = 0;
};

}  // namespace stepwell::server
