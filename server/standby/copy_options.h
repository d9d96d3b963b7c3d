#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "absl/time/time.h"
#include "base/random_id.h"

namespace stepwell::server {

// How a server takes its part among the copies of a shard.
struct CopyOptions {
  // A standby tries to take over once its primary has been silent for this long, and a primary goes
  // on without a standby after half of it.
  absl::Duration lease = absl::Seconds(5);
  // With fewer in sync, counting itself, a primary serves nothing.
  int min_copies = 1;
  // The operator's word that this copy is to follow that term as the primary, in sync or not.
  std::optional<uint64_t> force_primary;
  // When the data directory was made, in nanoseconds of Unix time. 0 if that is not known.
  int64_t born = 0;
  // A simulation draws these from its seed.
  std::function<uint64_t()> new_id = RandomId;
};

}  // namespace stepwell::server
