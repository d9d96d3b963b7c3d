#pragma once

#include "absl/synchronization/mutex.h"

namespace stepwell {

// Debian builds Abseil with its debugging on, so that every lock, gRPC's too, walks a graph under
// one global spin lock. This turns that off for the process, except in debug and sanitizer builds.
inline void TurnOffDeadlockDetection() {
#if defined(NDEBUG) && !defined(__SANITIZE_ADDRESS__)
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
#endif
}

}  // namespace stepwell
