#pragma once

#include <optional>
#include <string>

#include "stepwell/v1/service.pb.h"

namespace stepwell {
inline namespace client {

// What a handle's requests are about, and how it wants their answers.
struct Subject {
  // `request` is a PullRequest, a LookupRequest or a WriteRowsRequest.
  template <typename Request>
  void NameIn(Request& request) const {
    if (session) {
      *request.mutable_session() = *session;
      return;
    }
    request.set_model(model);
    if constexpr (requires { request.checkpoint(); }) request.set_checkpoint(checkpoint);
  }

  v1::PullRequest NewPull() const {
    v1::PullRequest request;
    NameIn(request);
    request.mutable_encoding()->set_wire(wire);
    return request;
  }

  std::string model;
  // Empty for the live model.
  std::string checkpoint;
  // Set for a worker, whose requests then fail if it is fenced or the model is rolled back.
  std::optional<v1::Session> session;
  // How parameters and rows travel to the client.
  v1::DType wire = v1::DTYPE_F32;
};

}  // namespace client
}  // namespace stepwell
