// The checks on a request that need no model. Each failure is InvalidArgument.

#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "server/partition/tensor_list.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell::server {

// Returns the request's tensors.
absl::StatusOr<TensorListRef> CheckOpen(const v1::OpenRequest& request);

absl::Status CheckMode(const v1::Mode& mode);

absl::Status CheckCursor(const std::string& cursor);

absl::Status CheckPush(const v1::Push& push, bool has_gradients);

absl::Status CheckEncoding(const v1::Encoding& encoding);

}  // namespace stepwell::server
