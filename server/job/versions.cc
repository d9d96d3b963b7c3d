#include "server/job/versions.h"

#include <algorithm>

#include "base/errors.h"
#include "base/status_macros.h"
#include "server/partition/limits.h"

namespace stepwell::server {

absl::StatusOr<TensorListRef> CheckPublish(const v1::PublishRequest& request) {
  RETURN_IF_ERROR(CheckName("model", request.model()));
  const uint32_t parts = std::max(request.parts(), 1U);
  if (parts > kMaxWorkers || request.part() >= parts) {
    return InvalidArgument("there is no part ", request.part(), " of ", parts, "; a version has ",
                           "at most ", kMaxWorkers, " parts, numbered from 0");
  }
  if (request.version() >> 62 != 0) {
    return InvalidArgument("a version must be below 2^62, and ", request.version(), " is not");
  }
  if (parts == 1 && request.tensors().empty()) {
    return InvalidArgument("there are no tensors to publish");
  }
  return TensorList::FromPublisher(request.tensors());
}

absl::StatusOr<std::optional<uint64_t>> FindVersion(const stored::ModelHeader& header,
                                                    const v1::PublishRequest& request) {
  if (!header.published()) {
    return AlreadyExists(
        "the model is trained here, and not published; publish under another name");
  }
  const auto earlier =
      std::ranges::find(header.requests(), request.request_id(), &stored::Published::Request::id);
  if (earlier != header.requests().end()) return std::optional(earlier->version());
  if (request.version() != 0 && request.version() < NextVersion(header)) {
    return AlreadyExists("the model has reached version ", NextVersion(header) - 1,
                         ", and versions only rise; give a later one than that, or none");
  }
  return std::optional<uint64_t>();
}

uint64_t NextVersion(const stored::ModelHeader& header) {
  return std::max(header.rounds().step() + 1, header.reused_steps());
}

}  // namespace stepwell::server
