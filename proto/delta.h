// Deltas and their lists of changes, which tensor.proto specifies. In all of this an element is
// `width` bytes wide: 1, 2, 4 or 8. Bytes need no alignment.

#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tensor/chunks.h"

namespace stepwell {

// The most that one delta covers. A tensor's elements are taken in spans of this size.
inline constexpr size_t kSpanBytes = size_t{1} << 20;

constexpr size_t ChunksInSpan(size_t width) { return kSpanBytes / width / kChunkElements; }

// A list of changes.
struct Changes {
  // InvalidArgument unless `bytes` are exactly such a list, within `count` elements. The memory
  // that it takes is bounded by `count`, which must be within a span.
  static absl::StatusOr<Changes> Parse(std::span<const std::byte> bytes, size_t width,
                                       size_t count);
  void AppendTo(std::string& out, size_t width) const;

  std::vector<uint32_t> positions;  // In ascending order.
  std::vector<uint64_t> steps;      // For each position, its step as tensor.proto defines it.
};

// Makes the delta of one span, from its pieces in order.
class DeltaEncoder {
 public:
  explicit DeltaEncoder(size_t width);
  ~DeltaEncoder();

  // The same whole elements, as the receiver holds them and as they are now.
  void Add(std::span<const std::byte> before, std::span<const std::byte> after);
  // Empty unless the delta is smaller than the elements.
  std::optional<std::string> Finish() const;

 private:
  struct Hash;

  const size_t width_;
  const std::unique_ptr<Hash> hash_;
  size_t count_ = 0;
  Changes changes_;
};

// A delta that has been received.
class Delta {
 public:
  // For `count` elements. InvalidArgument if it is malformed, covers more than a span, or is no
  // smaller than what it covers.
  static absl::StatusOr<Delta> Parse(std::span<const std::byte> bytes, size_t width,
                                     uint64_t count);

  // Whether it changes any of the `count` elements from `first` on.
  bool Touches(size_t first, size_t count) const;

  // Changes its elements, which are `pieces` in order, and writes to no piece that it does not
  // touch. If the result fails the checksum, it puts them back and returns false.
  [[nodiscard]] bool ApplyTo(std::span<const std::span<std::byte>> pieces) const;

 private:
  void Step(std::span<const std::span<std::byte>> pieces, bool forwards) const;

  size_t width_ = 0;
  uint64_t checksum_ = 0;
  Changes changes_;
};

}  // namespace stepwell
