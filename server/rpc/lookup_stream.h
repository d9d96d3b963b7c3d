#pragma once

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/partition/row_query.h"
#include "server/rpc/frame_stream.h"

namespace stepwell::server {

// Answers one lookup. The request is the lookup's last message, with the model, session and
// checkpoint of the stream's first.
using AnswerLookup =
    absl::FunctionRef<absl::StatusOr<Reading>(const v1::LookupRequest&, const RowQuery&)>;

// Serves a Lookup call until the client has no more.
absl::Status ServeLookups(FrameStream& stream, Workspace& workspace, AnswerLookup answer);

}  // namespace stepwell::server
