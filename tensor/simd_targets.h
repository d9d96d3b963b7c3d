// The Highway targets that kernels are compiled for. Include this before any Highway header.
//
// Kernels wait on memory, so finer targets would only lengthen the build. Leaving out SVE also
// gives every vector a size, and with it arithmetic operators and a place in arrays.

#pragma once

// The bit after HWY_NEON is NEON without AES, which Highway 1.0.3 reserves but does not name.
#define STEPWELL_NEON_TARGETS (HWY_NEON | (HWY_NEON << 1))
// Which of these two Highway uses depends on the compiler.
#define STEPWELL_SCALAR_TARGETS (HWY_EMU128 | HWY_SCALAR)

#define HWY_DISABLED_TARGETS \
  (~(HWY_AVX3 | HWY_AVX2 | STEPWELL_NEON_TARGETS | STEPWELL_SCALAR_TARGETS))
// Keeps the scalar target even where every CPU has a better one.
#define HWY_COMPILE_ALL_ATTAINABLE

#include "hwy/targets.h"
