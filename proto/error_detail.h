// The typed part of an error, which rides in an absl::Status and across gRPC.

#pragma once

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell {

// Names a v1::ErrorDetail among a status's payloads, and in a call's trailing metadata.
inline constexpr const char* kErrorDetailKey = "stepwell-error-bin";

// `status`, which is not OK, with a detail.
absl::Status WithDetail(absl::Status status, v1::ErrorDetail::Reason reason,
                        const std::string& tensor = "");

// `status`, which has a detail, saying how much more memory or disk it would take.
absl::Status WithMissingBytes(absl::Status status, uint64_t bytes);

// Empty if `status` has none.
v1::ErrorDetail DetailOf(const absl::Status& status);

}  // namespace stepwell
