#pragma once

#include "client/cpp/connection.h"
#include "stepwell/v1/service.pb.h"
#include "tensor/chunks.h"

namespace stepwell {
inline namespace client {

// One attempt at an Import call, with the chunks of the request's tensors.
absl::Status SendImport(const Connection& connection, const v1::ImportRequest& request,
                        ChunkSource& chunks, absl::Time deadline);

}  // namespace client
}  // namespace stepwell
