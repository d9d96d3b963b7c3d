#pragma once

#include "absl/status/status.h"
#include "base/errors.h"
#include "proto/error_detail.h"

namespace stepwell::server {

// The remedy that every refusal for want of memory names.
inline constexpr const char* kRaiseMemoryLimit = "raise --memory-limit";

// A ResourceExhausted that freeing memory may cure.
template <typename... Parts>
absl::Status ShortOfMemory(const Parts&... parts) {
  return WithDetail(ResourceExhausted(parts...), v1::ErrorDetail::REASON_SHORT_OF_MEMORY);
}

inline bool IsShortOfMemory(const absl::Status& status) {
  return DetailOf(status).reason() == v1::ErrorDetail::REASON_SHORT_OF_MEMORY;
}

}  // namespace stepwell::server
