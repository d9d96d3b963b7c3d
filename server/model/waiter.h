#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"

namespace stepwell::server {

// One call's wait for other workers. The server sets no deadline on it: it keeps telling the caller
// what it is waiting for, and goes on for as long as the caller wants.
class Waiter {
 public:
  // Called every 50 ms or so, with no lock held. An error ends the wait.
  using Report = std::function<absl::Status(const std::string& reason)>;

  explicit Waiter(Report report) : report_(std::move(report)) {}
  // One that makes its first report at `first_report`, and not after the usual pause.
  Waiter(Report report, absl::Time first_report)
      : report_(std::move(report)), next_report_(first_report) {}

  // Lets go of `mu` until `changed` is signalled or for a short while, and `at_most` that long, so
  // call it in a loop.
  absl::Status Wait(absl::Mutex& mu, absl::CondVar& changed,
                    absl::FunctionRef<std::string()> reason,
                    absl::Duration at_most = absl::InfiniteDuration())
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu) {
    constexpr absl::Duration kInterval = absl::Milliseconds(50);
    const absl::Time now = absl::Now();
    if (next_report_ == absl::InfiniteFuture()) next_report_ = now + kInterval;
    if (now < next_report_) {
      changed.WaitWithDeadline(&mu, std::min(next_report_, now + at_most));
      return absl::OkStatus();
    }
    next_report_ = now + kInterval;
    const std::string text = reason();
    mu.Unlock();
    absl::Status status = report_(text);
    mu.Lock();
    return status;
  }

 private:
  const Report report_;
  absl::Time next_report_ = absl::InfiniteFuture();
};

}  // namespace stepwell::server
