// A chunk of a gradient that is mostly zeros is staged, folded and logged sparse: as its other
// floats, followed by their positions as uint16s. It is sparse only if that is shorter than all its
// floats, so its size tells which it is.

#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "tensor/buffer.h"

namespace stepwell::server {

inline bool IsSparse(size_t bytes, size_t elements) { return bytes < elements * sizeof(float); }

// Fills `out`, which is one chunk, from a slice of DTYPE_SPARSE. InvalidArgument if that is
// malformed.
absl::Status DecodeSparseSlice(std::span<const std::byte> encoded, std::span<float> out);

// The bytes of a chunk with these floats: sparse, and in `scratch`, if that is shorter.
std::span<const std::byte> Compacted(std::span<const float> floats,
                                     std::vector<std::byte>& scratch);

// Whether `chunk` is sparse, with all its positions below `elements`. AddSparse and Expand require
// that.
bool IsSoundSparse(const Buffer& chunk, size_t elements);

// Adds `share` times a sparse chunk to `sum`.
void AddSparse(const Buffer& chunk, float share, std::span<float> sum);

// Fills `out` with the floats of a sparse chunk.
void Expand(const Buffer& chunk, std::span<float> out);

}  // namespace stepwell::server
