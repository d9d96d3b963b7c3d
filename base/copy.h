#pragma once

#include <algorithm>
#include <iterator>

namespace stepwell {

// Copies a contiguous range as one block, and returns the end of the copy. In GCC 12,
// std::ranges::copy takes a constant source one element at a time.
template <typename Range, typename T>
T* CopyBlock(const Range& from, T* to) {
  return std::copy_n(std::data(from), std::size(from), to);
}

}  // namespace stepwell
