#pragma once

#include <optional>

#include "client/cpp/connection.h"
#include "client/cpp/row_frames.h"
#include "stepwell/v1/service.pb.h"
#include "tensor/chunks.h"

namespace stepwell {
inline namespace client {

// One attempt at an Import call, with the chunks of the request's tensors and then the rows of its
// tables.
absl::Status SendImport(const Connection& connection, const v1::ImportRequest& request,
                        ChunkSource& chunks, RowStream& rows, absl::Time deadline);

// Puts all the request's tensors and tables on `device`, if there is one.
void MoveToDevice(std::optional<DeviceKind> device, v1::ImportRequest& request);

}  // namespace client
}  // namespace stepwell
