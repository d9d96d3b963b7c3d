#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "tests/support/status_matchers.h"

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

// Repeats a call whose timeout is so short that a busy machine may miss it. A Connect that misses
// it is `kUnavailable`.
template <typename Call>
auto DespiteTimeouts(const Call& call,
                     absl::StatusCode missed = absl::StatusCode::kDeadlineExceeded) {
  const absl::Time deadline = absl::Now() + kPatience;
  while (true) {
    auto result = call();
    if (StatusOf(result).code() != missed || absl::Now() > deadline) return result;
  }
}

// Repeats a call that is meant to time out, until it has got far enough to say `text` as it does.
template <typename Call>
absl::Status AwaitTimeout(const Call& call, const std::string& text) {
  const absl::Time deadline = absl::Now() + kPatience;
  while (true) {
    absl::Status status = StatusOf(call());
    const bool early =
        absl::IsDeadlineExceeded(status) && !absl::StrContains(status.message(), text);
    if (!early || absl::Now() > deadline) return status;
  }
}

}  // namespace stepwell::testing
