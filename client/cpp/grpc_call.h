#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "client/cpp/call.h"
#include "proto/channel.h"

namespace stepwell {
inline namespace client {

// Where one call goes. Only the thread that drives the call uses it, and none of it blocks.
class Destination {
 public:
  virtual ~Destination() = default;

  // The channel to use. The call asks repeatedly, until it gets a channel that is connected.
  virtual absl::StatusOr<std::shared_ptr<Channel>> Choose() = 0;

  // Whether Check can fail. If so, the call runs Check regularly while it waits, and copies its
  // data instead of borrowing it.
  virtual bool may_be_left() const = 0;

  // Returns an error if the call should be abandoned. Its latest message was sent `waited` ago.
  virtual absl::Status Check(absl::Duration waited) = 0;

  // The server has ended the call with `status`, or cannot be reached.
  virtual void NoteFailure(const absl::Status& status) = 0;
};

// Starts `method` of the ParameterServer service, or any other by its "/service/method". If the
// channel is down, the first write waits for it, and remakes it meanwhile. With `shard`, any other
// server turns the call away.
std::unique_ptr<Call> StartGrpcCall(std::unique_ptr<Destination> destination,
                                    const std::string& method, std::optional<size_t> shard);

// `status`, with its cause if the server at `address` did not know the method.
absl::Status ExplainUnimplemented(const absl::Status& status, const std::string& address);

}  // namespace client
}  // namespace stepwell
