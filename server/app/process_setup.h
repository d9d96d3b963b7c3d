#pragma once

#include "server/app/memory_plan.h"

namespace stepwell::server {

// Sets the signal dispositions, umask, descriptor limit and allocator that suit a server. Each is
// best effort. Call it before any thread starts.
void SetUpProcess(const MemoryPlan& memory);

}  // namespace stepwell::server
