#pragma once

#include <cstddef>
#include <span>

#include "proto/payload.h"
#include "tensor/dtype.h"

namespace stepwell {

// Fills `out` with elements that `data` has as `dtype`: int64s for kI64, and float32s for any
// other. `data` must have enough, and `out` must be aligned for its elements.
void ReadElements(Payload& data, DType dtype, std::span<std::byte> out);

// Fills `out` with floats that `data` has as DTYPE_Q8, from the start of a block.
void ReadQuantized(Payload& data, std::span<float> out);

}  // namespace stepwell
