#pragma once

#include <cstdint>

#include "absl/status/statusor.h"

namespace stepwell::server {

// How the memory limit is shared out, in bytes.
struct MemoryPlan {
  uint64_t tensors = 0;
  // For all else: RocksDB, gRPC's buffers, the allocator's spare memory, stacks and code.
  uint64_t allowance = 0;

  // Parts of the allowance.
  uint64_t rocksdb() const { return allowance / 4; }
  uint64_t spare_heap() const { return allowance / 4; }
};

// Sets aside 128 MiB, or half of a smaller limit. Fails if `limit` is too small to run in.
absl::StatusOr<MemoryPlan> PlanMemory(uint64_t limit);

}  // namespace stepwell::server
