#pragma once

#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "stepwell/peer/peer.pb.h"

namespace stepwell::server {

// Whether a follower holds `order` until a decision names it.
inline bool IsProposal(const peer::Order& order) {
  return order.has_step() || order.has_upload() || order.has_write_rows();
}

// The way from one server to the others of its cluster. It promises nothing: a message may be lost,
// repeated, or delivered long after its call has failed as Unavailable. Thread-safe; calls block.
class ShardLink {
 public:
  virtual ~ShardLink() = default;

  // Greets every other server at once, and waits a few seconds at most. The answers are by shard,
  // with an error in this server's own place.
  virtual std::vector<absl::StatusOr<peer::Greeting>> Greet(const peer::GreetRequest& request) = 0;

  // Gives each follower its order, `orders[0]` to shard 1, and runs `meanwhile` once while they
  // work. An order may take any time, so it waits for as long as `worth_waiting` says.
  virtual std::vector<absl::StatusOr<peer::Report>> Send(
      std::span<const peer::Order> orders, absl::FunctionRef<void()> meanwhile,
      absl::FunctionRef<bool()> worth_waiting) = 0;
};

}  // namespace stepwell::server
