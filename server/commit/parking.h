#pragma once

#include <cstdint>
#include <map>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "base/errors.h"

namespace stepwell::server {

// Keeps what one call has pinned until another comes for it, or for a while if none does.
// Thread-safe. It never waits for a step, because a step may be waiting for a pin to expire.
template <typename Pinned>
class Parking {
 public:
  void Park(uint64_t ticket, Pinned pinned) {
    const absl::MutexLock lock(&mu_);
    parked_.emplace(ticket, Parked{std::move(pinned), absl::Now()});
  }

  absl::StatusOr<Pinned> Collect(uint64_t ticket) {
    const absl::MutexLock lock(&mu_);
    auto parked = parked_.extract(ticket);
    if (parked.empty()) return Unavailable("the step that was held for this read is gone");
    return std::move(parked.mapped().pinned);
  }

  // Drops those that were parked before `ticket`, other than `kept`.
  void DropBefore(uint64_t ticket, uint64_t kept) {
    const absl::MutexLock lock(&mu_);
    std::erase_if(parked_,
                  [&](const auto& entry) { return entry.first < ticket && entry.first != kept; });
  }

  // Returns whether any are left.
  bool ExpireBefore(absl::Time cutoff) {
    const absl::MutexLock lock(&mu_);
    std::erase_if(parked_, [&](const auto& entry) { return entry.second.since < cutoff; });
    return !parked_.empty();
  }

 private:
  struct Parked {
    Pinned pinned;
    absl::Time since;
  };

  absl::Mutex mu_;
  std::map<uint64_t, Parked> parked_ ABSL_GUARDED_BY(mu_);
};

}  // namespace stepwell::server
