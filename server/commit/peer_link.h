#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "stepwell/peer/peer.pb.h"

namespace stepwell::server {

// How long a server is usually given to answer a greeting.
inline constexpr absl::Duration kGreetingTime = absl::Seconds(2);

// A request that names a model, and has yet to say what to do with it.
inline peer::Request RequestAbout(uint64_t model, const std::string& name) {
  peer::Request request;
  request.mutable_point()->set_model(model);
  request.mutable_point()->set_name(name);
  return request;
}

// Whether a follower holds the change that `request` makes until a decision names it.
inline bool Prepares(const peer::Request& request) {
  return request.has_prepare_step() || request.has_prepare_rows() ||
         request.has_prepare_version() ||
         (request.has_prepare_upload() && !request.prepare_upload().reserve());
}

// The way from one server to the others of its cluster. It is unreliable: a message may be lost,
// repeated, or delivered long after its call has failed as Unavailable. Thread-safe; calls block.
class PeerLink {
 public:
  virtual ~PeerLink() = default;

  // Greets every other server at once, and waits no longer than `patience`. The answers are by
  // shard, with an error in this server's own place.
  virtual std::vector<absl::StatusOr<peer::Greeting>> Greet(const peer::GreetRequest& request,
                                                            absl::Duration patience) = 0;

  // Gives each follower its request, `requests[0]` to shard 1, and runs `meanwhile` once while they
  // work. A request may take any time, so it waits for as long as `worth_waiting` says.
  virtual std::vector<absl::StatusOr<peer::Response>> Send(
      std::span<const peer::Request> requests, absl::FunctionRef<void()> meanwhile,
      absl::FunctionRef<bool()> worth_waiting) = 0;
};

}  // namespace stepwell::server
