#pragma once

#include <algorithm>
#include <cstdint>

#include "absl/container/flat_hash_map.h"
#include "absl/time/time.h"

namespace stepwell::server {

// When some sessions were last heard from.
using Heard = absl::flat_hash_map<uint64_t, absl::Time>;

// When each session was last heard from, by a clock that its owner advances. It is not stored, so
// after a restart every session starts with a whole lease. Not thread-safe.
class Leases {
 public:
  absl::Time now() const { return now_; }

  void AdvanceTo(absl::Time now) {
    now_ = std::max(now_, now);
    start_ = std::min(start_, now_);
  }

  void Renew(uint64_t session, absl::Time when) { heard_[session] = std::min(when, now_); }
  void End(uint64_t session) { heard_.erase(session); }
  void EndAll() { heard_.clear(); }

  // Not positive once it has run out.
  absl::Duration Left(uint64_t session, absl::Duration lease) const {
    const auto heard = heard_.find(session);
    return (heard == heard_.end() ? start_ : heard->second) + lease - now_;
  }

 private:
  absl::Time start_ = absl::InfiniteFuture();
  absl::Time now_ = absl::InfinitePast();
  Heard heard_;
};

}  // namespace stepwell::server
