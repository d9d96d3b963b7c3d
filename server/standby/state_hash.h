#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "server/partition/dense_partition.h"

namespace stepwell::server {

// Of the values, the optimizer state and any rows, in whatever order those come. It reads them all.
absl::StatusOr<uint64_t> HashState(const PinnedTensors& state);

}  // namespace stepwell::server
