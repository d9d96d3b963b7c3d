// Loops that move the same memory as a kernel, with the same vectors and prefetching, and next to
// no arithmetic: the speed that a kernel would have if computing were free.

#pragma once

#include <span>

namespace stepwell::bench {

// Reads `input`, unless it is null, and reads and writes back each of up to four arrays. Every
// array is a full chunk of floats.
void StreamUpdate(const float* input, std::span<float* const> updated);

// Reads a full chunk and writes half of one, and the reverse.
void StreamNarrowing(const float* chunk, float* half);
void StreamWidening(const float* half, float* chunk);

}  // namespace stepwell::bench
