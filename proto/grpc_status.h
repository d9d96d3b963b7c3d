// absl::Status and grpc::Status number their codes alike. A detail travels in trailing metadata.

#pragma once

#include <grpcpp/client_context.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/status.h>

#include <string>

#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "proto/error_detail.h"

namespace stepwell {

// The status that ends `call`.
inline grpc::Status ToGrpc(const absl::Status& status, grpc::ServerContext& call) {
  if (const auto detail = status.GetPayload(kErrorDetailKey)) {
    call.AddTrailingMetadata(kErrorDetailKey, std::string(*detail));
  }
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

// For a `call` that has finished.
inline absl::Status FromGrpc(const grpc::Status& status, const grpc::ClientContext& call) {
  absl::Status result(static_cast<absl::StatusCode>(status.error_code()), status.error_message());
  const auto& trailers = call.GetServerTrailingMetadata();
  if (const auto detail = trailers.find(kErrorDetailKey); detail != trailers.end()) {
    result.SetPayload(kErrorDetailKey,
                      absl::Cord(absl::string_view(detail->second.data(), detail->second.size())));
  }
  return result;
}

}  // namespace stepwell
