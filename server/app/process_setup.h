#pragma once

#include <cstdint>

#include "server/app/machine_limits.h"
#include "server/replica/scheduler.h"

namespace stepwell::server {

// Sets the signal dispositions, umask, descriptor limit and allocator that suit a server. Each is
// best effort. Call it before any thread starts.
void SetUpProcess(const MemoryPlan& memory);

// Gives the holes in the heap back to the system whenever the process is near its limit. By itself
// the allocator returns only the heap's end, and buffers of mixed sizes leave it half empty.
class HeapTrimmer {
 public:
  explicit HeapTrimmer(const MemoryPlan& memory);

 private:
  void Trim();

  const uint64_t most_resident_bytes_;
  Scheduler scheduler_{false};
  Alarm alarm_{scheduler_, Scheduler::Lane::kWatch, [this] { Trim(); }};
};

}  // namespace stepwell::server
