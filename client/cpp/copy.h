#pragma once

#include <optional>

#include "client/cpp/connection.h"
#include "client/cpp/piece_stream.h"
#include "stepwell/v1/service.pb.h"
#include "tensor/chunks.h"

namespace stepwell {
inline namespace client {

// One attempt at an Import call, with the chunks of the request's tensors and then the rows of its
// tables and the contents of its attachments.
absl::Status SendImport(const Connection& connection, const v1::ImportRequest& request,
                        ChunkSource& chunks, PieceStream& pieces, absl::Time deadline);

// Puts all the request's tensors and tables on `device`, if there is one.
void MoveToDevice(std::optional<DeviceKind> device, v1::ImportRequest& request);

}  // namespace client
}  // namespace stepwell
