#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "client/cpp/call.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell {
inline namespace client {

// Asks the server for shared memory on a new Step call. Returns a call whose data goes through it,
// or else, if there is none to be had, `call` itself. Either way the session has been sent.
absl::StatusOr<std::unique_ptr<Call>> TryToShareMemory(std::unique_ptr<Call> call,
                                                       const v1::Session& session,
                                                       absl::Time deadline);

}  // namespace client
}  // namespace stepwell
