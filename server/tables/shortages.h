// Errors for a shortage of memory or disk, which the caller may cure by freeing some.

#pragma once

#include <cstdint>
#include <utility>

#include "absl/status/status.h"
#include "base/errors.h"
#include "proto/error_detail.h"

namespace stepwell::server {

// The remedy that every error for a shortage of memory names.
inline constexpr const char* kRaiseMemoryLimit = "raise --memory-limit";

// A ResourceExhausted that freeing memory may cure.
template <typename... Parts>
absl::Status ShortOfMemory(const Parts&... parts) {
  return WithDetail(ResourceExhausted(parts...), v1::ErrorDetail::REASON_SHORT_OF_MEMORY);
}

inline bool IsShortOfMemory(const absl::Status& status) {
  return DetailOf(status).reason() == v1::ErrorDetail::REASON_SHORT_OF_MEMORY;
}

// `status`, a ResourceExhausted, marked as one that a snapshot may cure by freeing a log.
inline absl::Status ShortOfDisk(absl::Status status, uint64_t missing_bytes = 0) {
  return WithMissingBytes(WithDetail(std::move(status), v1::ErrorDetail::REASON_SHORT_OF_DISK),
                          missing_bytes);
}

}  // namespace stepwell::server
