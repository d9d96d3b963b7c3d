#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "server/replica/turnstile.h"

namespace stepwell::server {

// One call's wait for other workers. The server sets no deadline on it. The call sleeps until it is
// woken, except to tell its client what it is waiting for: soon at first, and then once a second.
class Waiter {
 public:
  // Called with no lock held. An error ends the wait.
  using Report = std::function<absl::Status(const std::string& reason)>;

  // While `urgent` is set, as when the server stops, a report is due at once. It may be null.
  explicit Waiter(Report report, const std::atomic<bool>* urgent = nullptr,
                  std::function<bool()> is_cancelled = nullptr)
      : report_(std::move(report)), urgent_(urgent), is_cancelled_(std::move(is_cancelled)) {}

  // Whether the client is known to have gone. Any thread may call it, and it does not block.
  bool IsCancelled() const { return is_cancelled_ && is_cancelled_(); }

  // Lets go of `mu` until `changed` is signalled. Returns whether a report is due instead. `crowd`
  // is the number of calls that wait for the same thing. Above 50, their reports are spaced out, so
  // that together they cost no more than those of 50.
  bool Sleep(absl::Mutex& mu, absl::CondVar& changed, int crowd = 1)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu) {
    if (urgent_ != nullptr && *urgent_) return true;
    if (due_ == absl::InfiniteFuture()) due_ = absl::Now() + pause_ * std::max(1, crowd / 50);
    return changed.WaitWithDeadline(&mu, due_);
  }

  absl::Status Tell(const std::string& reason) {
    pause_ = std::min(2 * pause_, absl::Seconds(1));
    due_ = absl::InfiniteFuture();
    return Interject(reason);
  }

  // Reports at once. Any thread may call it.
  absl::Status Interject(const std::string& reason) {
    const Turnstile::Turn turn(reports_);
    return report_(reason);
  }

  // Sleeps once, and reports if that is due. Call it in a loop that checks the condition.
  absl::Status Wait(absl::Mutex& mu, absl::CondVar& changed,
                    absl::FunctionRef<std::string()> reason) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu) {
    if (!Sleep(mu, changed)) return absl::OkStatus();
    const std::string text = reason();
    mu.Unlock();
    absl::Status status = Tell(text);
    mu.Lock();
    return status;
  }

 private:
  const Report report_;
  Turnstile reports_;
  const std::atomic<bool>* const urgent_;
  const std::function<bool()> is_cancelled_;
  absl::Duration pause_ = absl::Milliseconds(50);
  absl::Time due_ = absl::InfiniteFuture();
};

}  // namespace stepwell::server
