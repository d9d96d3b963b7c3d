#include "tensor/casts.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <random>
#include <vector>

#include "tests/support/simd_targets.h"

namespace stepwell {
namespace {

using testing::ForEachSimdTarget;
using testing::Misaligned;
using testing::SameBits;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// A 16-bit format by its definition, with none of the bit tricks under test.
struct Format {
  DType dtype;
  int fraction_bits;
  int bias;

  uint16_t infinity() const { return (2 * bias + 1) << fraction_bits; }

  // Given infinity(), the power of two that would follow the largest finite value.
  double Value(uint16_t magnitude) const {
    const int exponent = magnitude >> fraction_bits;
    const int one = 1 << fraction_bits;
    const int significand = magnitude % one + (exponent == 0 ? 0 : one);
    return std::ldexp(significand, std::max(exponent, 1) - bias - fraction_bits);
  }
};

constexpr Format kBF16 = {DType::kBF16, 7, 127};
constexpr Format kF16 = {DType::kF16, 10, 15};

template <typename Stored>
std::vector<Stored> Encoded(const std::vector<float>& floats, DType dtype) {
  std::vector<Stored> out(floats.size());
  EncodeFloats(floats, dtype, std::as_writable_bytes(std::span(out)));
  return out;
}

template <typename Stored>
std::vector<float> Decoded(const std::vector<Stored>& stored, DType dtype) {
  std::vector<float> out(stored.size());
  DecodeFloats(std::as_bytes(std::span(stored)), dtype, out);
  return out;
}

// Floats and their 16-bit counterparts.
struct Pairs {
  void AddWithBothSigns(float value, int half) {
    floats.insert(floats.end(), {value, -value});
    halves.insert(halves.end(),
                  {static_cast<uint16_t>(half), static_cast<uint16_t>(half | 0x8000)});
  }

  std::vector<float> floats;
  std::vector<uint16_t> halves;
};

TEST(Casts, WidenEveryNumberExactly) {
  for (const Format& format : {kBF16, kF16}) {
    Pairs pairs;
    pairs.AddWithBothSigns(kInfinity, format.infinity());
    for (uint16_t half = 0; half < format.infinity(); ++half) {
      pairs.AddWithBothSigns(static_cast<float>(format.Value(half)), half);
    }
    ForEachSimdTarget(
        [&] { EXPECT_TRUE(SameBits(Decoded(pairs.halves, format.dtype), pairs.floats)); });
  }
}

TEST(Casts, RoundToNearestEvenAtEveryBoundary) {
  for (const Format& format : {kBF16, kF16}) {
    Pairs pairs;
    pairs.AddWithBothSigns(kInfinity, format.infinity());
    pairs.AddWithBothSigns(std::numeric_limits<float>::max(), format.infinity());
    pairs.AddWithBothSigns(std::numeric_limits<float>::denorm_min(), 0);
    for (uint16_t half = 0; half < format.infinity(); ++half) {
      const auto tie = static_cast<float>((format.Value(half) + format.Value(half + 1)) / 2);
      pairs.AddWithBothSigns(static_cast<float>(format.Value(half)), half);
      pairs.AddWithBothSigns(std::nextafter(tie, 0.0F), half);
      pairs.AddWithBothSigns(tie, half + half % 2);
      pairs.AddWithBothSigns(std::nextafter(tie, kInfinity), half + 1);
    }
    ForEachSimdTarget(
        [&] { EXPECT_EQ(Encoded<uint16_t>(pairs.floats, format.dtype), pairs.halves); });
  }
}

TEST(Casts, NarrowANaNToAQuietNaN) {
  for (const Format& format : {kBF16, kF16}) {
    const int quiet_nan = format.infinity() | 1 << (format.fraction_bits - 1);
    Pairs pairs;
    // Truncation would turn the shortest payloads into infinity, and rounding the longest into -0.
    for (int length = 1; length <= 23; ++length) {
      const int payload = (1 << length) - 1;
      pairs.AddWithBothSigns(std::bit_cast<float>(0x7f800000 | payload),
                             quiet_nan | payload >> (23 - format.fraction_bits));
    }
    ForEachSimdTarget(
        [&] { EXPECT_EQ(Encoded<uint16_t>(pairs.floats, format.dtype), pairs.halves); });
  }
}

TEST(Casts, WidenEveryNaNToTheSameNaN) {
  for (const Format& format : {kBF16, kF16}) {
    const int quiet = format.dtype == DType::kF16 ? 0x400000 : 0;
    Pairs pairs;
    for (int payload = 1; payload < 1 << format.fraction_bits; ++payload) {
      const int bits = 0x7f800000 | quiet | payload << (23 - format.fraction_bits);
      pairs.AddWithBothSigns(std::bit_cast<float>(bits), format.infinity() | payload);
    }
    ForEachSimdTarget(
        [&] { EXPECT_TRUE(SameBits(Decoded(pairs.halves, format.dtype), pairs.floats)); });
  }
}

TEST(Casts, RoundDoublesToNearestEven) {
  const std::vector<double> doubles = {1 + 0x1p-24, 1 + 0x3p-24, 1e39,   -1e39,
                                       0x1p-150,    0x3p-150,    -1e-60, 0.1};
  const std::vector<float> floats = {1, 1 + 0x1p-22F, kInfinity, -kInfinity,
                                     0, 0x1p-148F,    -0.0F,     0.1F};
  ForEachSimdTarget([&] {
    EXPECT_TRUE(SameBits(Decoded(doubles, DType::kF64), floats));
    EXPECT_EQ(Encoded<double>(floats, DType::kF64),
              std::vector<double>(floats.begin(), floats.end()));
  });
}

// Converts random bits in one call, then one element at a time, which uses no vector.
void ExpectSameAsOneByOne(DType dtype, size_t count, size_t offset, std::mt19937& random) {
  const size_t width = ElementBytes(dtype);
  std::vector<float> floats(count);
  for (float& value : floats) value = std::bit_cast<float>(static_cast<uint32_t>(random()));
  std::vector<std::byte> bytes(count * width);
  std::vector<float> decoded(count);
  for (size_t i = 0; i < count; ++i) {
    const auto element = std::span(bytes).subspan(i * width, width);
    EncodeFloats({&floats[i], 1}, dtype, element);
    DecodeFloats(element, dtype, {&decoded[i], 1});
  }

  Misaligned wide(floats, offset);
  Misaligned narrow(std::vector<std::byte>(bytes.size()), offset);
  EncodeFloats(wide.span(), dtype, narrow.span());
  EXPECT_TRUE(std::equal(bytes.begin(), bytes.end(), narrow.span().begin()));
  std::fill_n(wide.span().begin(), count, 0.0F);
  DecodeFloats(narrow.span(), dtype, wide.span());
  EXPECT_TRUE(SameBits(wide.span(), dtype == DType::kF32 ? floats : decoded));
}

TEST(Casts, GiveTheSameBitsAtEveryLengthAndAlignment) {
  ForEachSimdTarget([] {
    std::mt19937 random(1);
    for (const DType dtype : {DType::kF32, DType::kBF16, DType::kF16, DType::kF64}) {
      for (size_t count = 0; count <= 67; ++count) {
        for (size_t offset = 0; offset < 8; ++offset) {
          ExpectSameAsOneByOne(dtype, count, offset, random);
        }
      }
    }
  });
}

}  // namespace
}  // namespace stepwell
