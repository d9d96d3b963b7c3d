// Which shard holds a row. Clients and stored models depend on every bit of it.

#pragma once

#include <cstddef>
#include <cstdint>

namespace stepwell {

inline constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;

// SplitMix64's finalizer: every bit of the input changes about half of those of the output.
constexpr uint64_t MixBits(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

// Its high half chooses the shard, which leaves the low half for uses that must not depend on that.
constexpr uint64_t HashOfRow(int64_t id) {
  return MixBits(static_cast<uint64_t>(id) + kGoldenRatio);
}

// Any run or stride of ids is spread evenly.
constexpr size_t ShardOfRow(int64_t id, size_t shards) {
  return (HashOfRow(id) >> 32) * shards >> 32;
}

}  // namespace stepwell
