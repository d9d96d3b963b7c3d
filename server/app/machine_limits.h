// How much of the machine the server may use, and how it shares that out.

#pragma once

#include <cstdint>
#include <filesystem>

#include "absl/status/statusor.h"

namespace stepwell::server {

struct MachineLimits {
  uint64_t memory_bytes = 0;
  int cpus = 1;
};

// The machine's memory, and the CPUs that this process may be scheduled on.
MachineLimits HardwareLimits();

// `limits`, lowered to those of this process's control groups (v1 or v2) and their ancestors. Part
// of a CPU counts as a whole one. Reads /proc and /sys below `root`; what is missing sets no limit.
MachineLimits WithinCgroups(MachineLimits limits, const std::filesystem::path& root = "/");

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
