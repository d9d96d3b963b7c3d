#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace stepwell {

// Compares the bits of two equally long runs of elements, each `width` bytes wide: 1, 2, 4 or 8.
// Appends the position of each that differs to `positions`, counting from `first`. The bytes need
// no alignment.
void FindDifferences(std::span<const std::byte> a, std::span<const std::byte> b, size_t width,
                     uint32_t first, std::vector<uint32_t>& positions);

}  // namespace stepwell
