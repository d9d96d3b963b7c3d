#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "server/partition/dense_partition.h"

namespace stepwell::server {

// Hashes the values, the optimizer state and any rows. The order of the rows does not matter. It
// reads the whole state.
absl::StatusOr<uint64_t> HashState(const PinnedTensors& state);

}  // namespace stepwell::server
