#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "absl/time/time.h"
#include "base/random_id.h"

namespace stepwell::server {

// The settings of a server that is one of a shard's copies.
struct CopyOptions {
  // A standby tries to take over once its primary has been silent for this long. A primary drops a
  // standby that has been silent for half as long.
  absl::Duration lease = absl::Seconds(5);
  // A primary serves only while this many copies are in sync, counting itself.
  int min_copies = 1;
  // If the latest term is this one, the copy becomes the next primary even if it is not in sync.
  std::optional<uint64_t> force_primary;
  // When the data directory was made, in nanoseconds of Unix time. 0 if that is not known.
  int64_t born = 0;
  // Makes the ids of groups and copies. The simulation replaces it, to be repeatable.
  std::function<uint64_t()> new_id = RandomId;
};

}  // namespace stepwell::server
