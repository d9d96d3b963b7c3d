#pragma once

#include <cstdint>
#include <filesystem>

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

}  // namespace stepwell::server
