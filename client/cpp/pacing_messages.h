// Modes and schedules, between the client's plain structs and the protocol's messages.

#pragma once

#include "absl/status/statusor.h"
#include "stepwell/modes.h"
#include "stepwell/schedules.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell {
inline namespace client {

// InvalidArgument for a 0 that the protocol would take for "the default". The server checks the
// rest.
absl::StatusOr<v1::Mode> ToMessage(const Mode& mode);
Mode FromMessage(const v1::Mode& mode);

v1::Schedule ToMessage(const Schedule& schedule);

}  // namespace client
}  // namespace stepwell
