#pragma once

#include "absl/time/clock.h"
#include "absl/time/time.h"

namespace stepwell::testing {

// How long a test waits for something that must happen. Only a failing test waits it out, so it is
// long enough for a sanitizer build on a busy machine.
inline constexpr absl::Duration kPatience = absl::Seconds(90);

// Polls until `condition()` holds. False if it never does.
template <typename Condition>
[[nodiscard]] bool Eventually(const Condition& condition, absl::Duration patience = kPatience) {
  const absl::Time deadline = absl::Now() + patience;
  while (!condition()) {
    if (absl::Now() > deadline) return false;
    absl::SleepFor(absl::Milliseconds(5));
  }
  return true;
}

}  // namespace stepwell::testing
