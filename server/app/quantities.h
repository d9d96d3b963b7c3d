// Numbers and units as people type them. Case, and space before a unit, do not matter. An error
// says what was expected, and leaves naming the value to the caller.

#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace stepwell::server {

// "8GiB", "1.5 GB", "512Mi", or a bare number of bytes. As in Kubernetes, G is 10^9 and Gi is 2^30.
absl::StatusOr<uint64_t> ParseByteSize(const std::string& text);

// "500ms", "30 min", "1h30m", or a bare number of seconds. Never negative, nor above a year.
absl::StatusOr<absl::Duration> ParseInterval(const std::string& text);

}  // namespace stepwell::server
