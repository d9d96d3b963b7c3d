// The rules for publishing: what a client may send, and which number a version gets.

#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "server/partition/staged_values.h"
#include "stepwell/stored/records.pb.h"

namespace stepwell::server {

// One client's part of a version, with all its values.
struct VersionPart {
  const v1::PublishRequest* request = nullptr;
  StagedValues* values = nullptr;
};

// Checks what can be checked without the model, and returns the request's tensors.
absl::StatusOr<TensorListRef> CheckPublish(const v1::PublishRequest& request);

// The version that `request` has already made, if it is a retry. AlreadyExists if the model is not
// a published one, or has had the version that the request names.
absl::StatusOr<std::optional<uint64_t>> FindVersion(const stored::ModelHeader& header,
                                                    const v1::PublishRequest& request);

// The lowest number that the model has never had, even before a restore.
uint64_t NextVersion(const stored::ModelHeader& header);

}  // namespace stepwell::server
