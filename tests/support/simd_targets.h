// For tests of kernels. Programs that include this link stepwell_tensor.

#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/check.h"
#include "tensor/simd.h"

namespace stepwell::testing {

// Calls `body` under each SIMD target that this CPU has, up to the first that fails.
template <typename Body>
void ForEachSimdTarget(Body body) {
  for (const std::string name : {"scalar", "neon", "avx2", "avx512"}) {
    if (::testing::Test::HasFailure() || !SelectSimdTarget(name).ok()) continue;
    SCOPED_TRACE(name);
    body();
  }
  STEPWELL_CHECK(SelectSimdTarget("auto").ok());
}

// Compares bit patterns, which tells 0 from -0 and one NaN from another.
inline ::testing::AssertionResult SameBits(std::span<const float> actual,
                                           std::span<const float> expected) {
  if (actual.size() != expected.size()) return ::testing::AssertionFailure() << "lengths differ";
  for (size_t i = 0; i < actual.size(); ++i) {
    if (std::bit_cast<uint32_t>(actual[i]) == std::bit_cast<uint32_t>(expected[i])) continue;
    return ::testing::AssertionFailure() << "element " << i << " of " << actual.size() << " is "
                                         << actual[i] << ", not " << expected[i];
  }
  return ::testing::AssertionSuccess();
}

// A copy of `values` that starts `offset` elements into its allocation and ends with it, so that
// AddressSanitizer sees any access past the end.
template <typename T>
class Misaligned {
 public:
  Misaligned(const std::vector<T>& values, size_t offset)
      : storage_(offset + values.size()), offset_(offset) {
    std::copy(values.begin(), values.end(), span().begin());
  }

  std::span<T> span() { return std::span(storage_).subspan(offset_); }

 private:
  std::vector<T> storage_;
  size_t offset_;
};

}  // namespace stepwell::testing
