#pragma once

#include <grpcpp/support/byte_buffer.h>

#include <cstddef>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "server/model/reading.h"

namespace stepwell::server {

using FrameSink =
    absl::FunctionRef<absl::Status(const grpc::ByteBuffer& frame, size_t value_bytes)>;

// Cuts `reading` into the frames of an update. Values that need no conversion are lent to gRPC, and
// stay pinned until it has sent them.
absl::Status WriteUpdate(Reading reading, const v1::Encoding& encoding, FrameSink sink);

}  // namespace stepwell::server
