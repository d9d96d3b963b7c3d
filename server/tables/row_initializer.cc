#include "server/tables/row_initializer.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numbers>

#include "proto/row_hash.h"

namespace stepwell::server {
namespace {

// These are series, since the C library's last bits differ from one release to the next. They have
// no branches, so the compiler can run them on vectors.

float Log(float x) {
  constexpr int32_t kRootHalf = std::bit_cast<int32_t>(std::numbers::sqrt2_v<float> / 2);
  const int32_t exponent = (std::bit_cast<int32_t>(x) - kRootHalf) >> 23;
  const auto near_one = std::bit_cast<float>(std::bit_cast<int32_t>(x) - exponent * (1 << 23));
  const float s = (near_one - 1) / (near_one + 1);
  const float q = s * s;
  return 2 * s * (1 + q * (1.F / 3 + q * (1.F / 5 + q * (1.F / 7)))) +
         static_cast<float>(exponent) * std::numbers::ln2_v<float>;
}

// For an angle within a quarter turn of zero, as is the next.
float Sine(float x) {
  const float q = x * x;
  return x * (1 - q * (1.F / 6 - q * (1.F / 120 - q * (1.F / 5040 - q * (1.F / 362880)))));
}

float Cosine(float x) {
  const float q = x * x;
  return 1 - q * (1.F / 2 - q * (1.F / 24 - q * (1.F / 720 - q * (1.F / 40320 - q / 3628800))));
}

// Box and Muller's transform, which makes two normal numbers of each hash.
constexpr size_t kPairs = 8;
std::array<float, 2 * kPairs> Normals(uint64_t& state) {
  std::array<int32_t, kPairs> high;
  std::array<int32_t, kPairs> low;
  for (size_t i = 0; i < kPairs; ++i) {
    const uint64_t hash = MixBits(state += kGoldenRatio);
    high[i] = static_cast<int32_t>(hash >> 40);
    low[i] = static_cast<int32_t>(hash);
  }
  std::array<float, kPairs> squares;
  std::array<float, 2 * kPairs> normals;
  for (size_t i = 0; i < kPairs; ++i) {
    squares[i] = -2 * Log(static_cast<float>(high[i] + 1) * 0x1p-24F);
    const float angle = static_cast<float>(low[i] >> 8) * (0x1p-24F * std::numbers::pi_v<float>);
    normals[i] = Sine(angle);
    normals[kPairs + i] = Cosine(angle) * static_cast<float>(1 - 2 * (low[i] & 1));
  }
  for (size_t i = 0; i < kPairs; ++i) {
    const float radius = std::sqrt(squares[i]);
    normals[i] *= radius;
    normals[kPairs + i] *= radius;
  }
  return normals;
}

}  // namespace

RowInitializer::RowInitializer(const v1::Tensor& table)
    : std_(static_cast<float>(table.table().init().std())),
      key_(MixBits(table.table().init().seed() + kGoldenRatio)) {
  for (const char byte : table.name()) key_ = MixBits(key_ + static_cast<unsigned char>(byte));
}

void RowInitializer::Fill(int64_t id, std::span<float> values) const {
  if (std_ == 0) {
    std::ranges::fill(values, 0);
    return;
  }
  uint64_t state = MixBits(key_ ^ static_cast<uint64_t>(id));
  for (size_t first = 0; first < values.size(); first += 2 * kPairs) {
    const std::array<float, 2 * kPairs> normals = Normals(state);
    const size_t count = std::min(normals.size(), values.size() - first);
    for (size_t i = 0; i < count; ++i) values[first + i] = std_ * normals[i];
  }
}

uint64_t RowInitializer::Noise(int64_t id, int64_t step) const {
  return MixBits(MixBits(key_ ^ static_cast<uint64_t>(id)) ^ static_cast<uint64_t>(step));
}

}  // namespace stepwell::server
