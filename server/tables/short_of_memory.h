#pragma once

#include "absl/status/status.h"
#include "absl/strings/match.h"

namespace stepwell::server {

// The remedy that every refusal for want of memory names.
inline constexpr const char* kRaiseMemoryLimit = "raise --memory-limit";

// Goes by the remedy, since only a code and a message come through from a follower.
inline bool IsShortOfMemory(const absl::Status& status) {
  return (absl::IsResourceExhausted(status) || absl::IsUnavailable(status)) &&
         absl::StrContains(status.message(), kRaiseMemoryLimit);
}

}  // namespace stepwell::server
