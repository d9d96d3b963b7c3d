#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "client/cpp/call.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell {
inline namespace client {

// Asks the server for shared memory, on a Step or Lookup call that is new or between two exchanges.
// `request` has whatever the stream's first message needs, if this is the first. Returns a call
// whose data goes through the memory, or else, if there is none to be had, `call` itself.
template <typename Request>
absl::StatusOr<std::unique_ptr<Call>> TryToShareMemory(std::unique_ptr<Call> call, Request request,
                                                       absl::Time deadline);

}  // namespace client
}  // namespace stepwell
