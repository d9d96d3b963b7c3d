// When a round closes. docs/modes.md helps to choose.

#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "absl/time/time.h"

namespace stepwell {
inline namespace client {

// A round closes once each of `workers` workers has pushed, skipped or finished.
struct Sync {
  uint32_t workers = 1;
};

// A round closes once every live worker has pushed or skipped, or `grace` after the
// `min_workers`-th has. Workers come and go at any step, and a late push is turned away.
struct Elastic {
  uint32_t min_workers = 1;
  absl::Duration grace;
  // A worker that is silent for this long is not waited for. An open Model is never silent.
  absl::Duration lease = absl::Seconds(10);
};

// Each `pushes_per_step` pushes are a step, whatever step they started from.
struct Async {
  // A push made from parameters that are more steps old than this is turned away.
  std::optional<uint64_t> max_staleness;
  // A worker waits while it is more pushes ahead of the slowest live one than this.
  std::optional<uint64_t> max_ahead;
  uint32_t pushes_per_step = 1;
  // Gradients are multiplied by (1 + staleness) to the power of minus this.
  double staleness_exponent = 0;
  // As in Elastic.
  absl::Duration lease = absl::Seconds(10);
};

using Mode = std::variant<Sync, Elastic, Async>;

}  // namespace client
}  // namespace stepwell
