#pragma once

#include <list>
#include <mutex>

#include "absl/synchronization/mutex.h"

namespace stepwell::server {

// Puts the writers of something in order, first come first served. A turn may last through I/O,
// which a lock must not, so whatever only reads or reports takes none. Thread-safe.
class Turnstile {
 public:
  // Lasts until it is destroyed.
  class Turn {
   public:
    // Blocks until the earlier turns have ended.
    explicit Turn(Turnstile& turnstile) : turnstile_(&turnstile) { turnstile.Enter(); }
    // Is false, and no turn, if it would have to wait.
    Turn(Turnstile& turnstile, std::try_to_lock_t /*tag*/)
        : turnstile_(turnstile.TryEnter() ? &turnstile : nullptr) {}
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() {
      if (turnstile_ != nullptr) turnstile_->Leave();
    }

    explicit operator bool() const { return turnstile_ != nullptr; }

   private:
    Turnstile* const turnstile_;
  };

 private:
  void Enter() {
    const absl::MutexLock lock(&mu_);
    const auto place = queue_.emplace(queue_.end());
    while (place != queue_.begin()) place->Wait(&mu_);
  }

  bool TryEnter() {
    const absl::MutexLock lock(&mu_);
    if (!queue_.empty()) return false;
    queue_.emplace_back();
    return true;
  }

  void Leave() {
    const absl::MutexLock lock(&mu_);
    queue_.pop_front();
    if (!queue_.empty()) queue_.front().Signal();
  }

  absl::Mutex mu_;
  std::list<absl::CondVar> queue_ ABSL_GUARDED_BY(mu_);  // The first has the turn.
};

}  // namespace stepwell::server
