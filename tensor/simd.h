// The choice of instruction set for every kernel in the process.

#pragma once

#include <string>

#include "absl/status/status.h"

namespace stepwell {

// Makes kernels use "auto" (the best that this CPU has), "avx512", "avx2", "neon" or "scalar".
// Fails, changing nothing, if the name is unknown or the CPU lacks it. Call it while no kernel
// runs.
absl::Status SelectSimdTarget(const std::string& name);

// The target that kernels dispatch to now, such as "avx2".
std::string SimdTargetName();

}  // namespace stepwell
