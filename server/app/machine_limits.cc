#include "server/app/machine_limits.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_split.h"
#include "base/errors.h"
#include "base/text.h"

namespace stepwell::server {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kSmallestLimit = uint64_t{64} << 20;
constexpr uint64_t kFullAllowance = uint64_t{128} << 20;

// The positive numbers that a file starts with. "max" and "-1", which mean no limit, give none.
std::vector<uint64_t> ReadNumbers(const fs::path& path) {
  std::vector<uint64_t> numbers;
  std::ifstream file(path);
  for (int64_t number = 0; file >> number && number > 0;) {
    numbers.push_back(static_cast<uint64_t>(number));
  }
  return numbers;
}

// The CPU time that a group may use in each period, then the period.
std::vector<uint64_t> ReadCpuQuota(const fs::path& group) {
  std::vector<uint64_t> quota = ReadNumbers(group / "cpu.max");
  for (const char* v1_file : {"cpu.cfs_quota_us", "cpu.cfs_period_us"}) {
    for (const uint64_t number : ReadNumbers(group / v1_file)) quota.push_back(number);
  }
  return quota;
}

void LowerToGroup(const fs::path& group, MachineLimits& limits) {
  // Above memory.high the kernel slows a process almost to a stop.
  for (const char* file : {"memory.max", "memory.high", "memory.limit_in_bytes"}) {
    for (const uint64_t bytes : ReadNumbers(group / file)) {
      limits.memory_bytes = std::min(limits.memory_bytes, bytes);
    }
  }
  if (const std::vector<uint64_t> quota = ReadCpuQuota(group); quota.size() == 2) {
    const uint64_t cpus = (quota[0] + quota[1] - 1) / quota[1];
    limits.cpus = static_cast<int>(std::min(cpus, static_cast<uint64_t>(limits.cpus)));
  }
}

// Starting at the mount also covers a container that sees its own group there, while /proc gives
// the path that the group has on the host.
void LowerToLineage(fs::path mount, const fs::path& group, MachineLimits& limits) {
  LowerToGroup(mount, limits);
  for (const fs::path& name : group.lexically_normal().relative_path()) {
    LowerToGroup(mount /= name, limits);
  }
}

}  // namespace

MachineLimits HardwareLimits() {
  cpu_set_t allowed;
  const int cpus = sched_getaffinity(0, sizeof(allowed), &allowed) == 0
                       ? CPU_COUNT(&allowed)
                       : static_cast<int>(std::thread::hardware_concurrency());
  return {.memory_bytes = static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)),
          .cpus = std::max(cpus, 1)};
}

MachineLimits WithinCgroups(MachineLimits limits, const fs::path& root) {
  const fs::path mounts = root / "sys/fs/cgroup";
  std::ifstream memberships(root / "proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    // "ID:CONTROLLERS:PATH". Version 1 mounts each controller by its name; version 2 names none.
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    for (const absl::string_view controller : absl::StrSplit(fields[1], ',')) {
      if (controller.empty() || controller == "memory" || controller == "cpu") {
        LowerToLineage(mounts / std::string(controller), fields[2], limits);
      }
    }
  }
  return limits;
}

absl::StatusOr<MemoryPlan> PlanMemory(uint64_t limit) {
  if (limit < kSmallestLimit) {
    return InvalidArgument("the server needs at least ", FormatBytes(kSmallestLimit),
                           " of memory, and this is ", FormatBytes(limit));
  }
  const uint64_t allowance = std::min(kFullAllowance, limit / 2);
  return MemoryPlan{.tensors = limit - allowance, .allowance = allowance};
}

}  // namespace stepwell::server
