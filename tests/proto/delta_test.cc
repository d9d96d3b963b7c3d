// The codec of deltas, against a plain reading of tensor.proto.

#include "proto/delta.h"

#define XXH_INLINE_ALL
#include <xxhash.h>
#include <zstd.h>

#include <algorithm>
#include <cstring>
#include <random>
#include <string>
#include <vector>

#include "base/errors.h"
#include "tests/support/simd_targets.h"
#include "tests/support/status_matchers.h"

namespace stepwell::testing {
namespace {

using Elements = std::vector<uint64_t>;
using RawBytes = std::vector<std::byte>;

std::span<const std::byte> BytesIn(const std::string& text) {
  return std::as_bytes(std::span(text));
}

std::string LittleEndian(uint64_t value, size_t width) {
  return {reinterpret_cast<const char*>(&value), width};
}

RawBytes Packed(const Elements& elements, size_t width) {
  RawBytes bytes(elements.size() * width);
  for (size_t i = 0; i < elements.size(); ++i) std::memcpy(&bytes[i * width], &elements[i], width);
  return bytes;
}

uint64_t AllOnes(size_t width) { return ~uint64_t{0} >> (64 - 8 * width); }

// A list of `size` changes, whose frame holds `runs`.
std::string ListOf(uint32_t size, const std::string& runs) {
  std::string frame(ZSTD_compressBound(runs.size()), '\0');
  frame.resize(ZSTD_compress(frame.data(), frame.size(), runs.data(), runs.size(), 1));
  return LittleEndian(size, 4) + frame;
}

struct PlainChanges {
  uint32_t size = 0;
  std::string runs;
};

PlainChanges PlainChangesBetween(const Elements& before, const Elements& after, size_t width) {
  std::vector<std::string> runs(3 + width);
  uint64_t gap = 0;
  for (size_t i = 0; i < before.size(); ++i) {
    const uint64_t up = (after[i] - before[i]) & AllOnes(width);
    const uint64_t down = (before[i] - after[i]) & AllOnes(width);
    if (up == 0) {
      ++gap;
      continue;
    }
    const uint64_t step = up < down ? 2 * up - 1 : 2 * down - 2;
    runs[0] += LittleEndian(gap, 1);
    runs[1] +=
        LittleEndian(std::min<uint64_t>(gap / 256, 15) * 16 + std::min<uint64_t>(step, 15), 1);
    if (gap / 256 >= 15) runs[2] += LittleEndian(gap / 256 - 15, 2);
    for (size_t byte = 0; step >= 15 && byte < width; ++byte) {
      runs[3 + byte] += LittleEndian((step - 15) >> (8 * byte), 1);
    }
    gap = 0;
  }
  PlainChanges plain = {.size = static_cast<uint32_t>(runs[0].size())};
  for (const std::string& run : runs) plain.runs += run;
  return plain;
}

// Cuts `bytes` in two, between elements and not between vectors.
std::vector<std::span<std::byte>> TwoPieces(std::span<std::byte> bytes, size_t width) {
  const size_t cut = bytes.size() / width / 3 * width;
  return {bytes.first(cut), bytes.subspan(cut)};
}

std::optional<std::string> EncodeDelta(const RawBytes& before, const RawBytes& after, size_t width,
                                       size_t misalignment = 0) {
  Misaligned old(before, misalignment);
  Misaligned now(after, 2 * misalignment);
  DeltaEncoder encoder(width);
  for (const size_t piece : {0, 1}) {
    encoder.Add(TwoPieces(old.span(), width)[piece], TwoPieces(now.span(), width)[piece]);
  }
  return encoder.Finish();
}

// The encoder writes what the specification says, and the decoder reads that, whoever compressed
// it.
void ExpectRoundTrip(const Elements& before, const Elements& after, size_t width,
                     size_t misalignment) {
  SCOPED_TRACE(absl::StrCat(before.size(), " elements of ", width, " bytes"));
  const RawBytes old = Packed(before, width);
  const RawBytes now = Packed(after, width);
  const PlainChanges plain = PlainChangesBetween(before, after, width);
  const std::string checksum = LittleEndian(XXH3_64bits(now.data(), now.size()), 8);
  std::string ours;
  ForEachSimdTarget([&] {
    ours = EncodeDelta(old, now, width, misalignment).value_or("");
    ASSERT_EQ(ours.substr(0, 12), checksum + LittleEndian(plain.size, 4));
    std::string runs(plain.runs.size(), '\0');
    ASSERT_EQ(ZSTD_decompress(runs.data(), runs.size(), &ours[12], ours.size() - 12), runs.size());
    ASSERT_TRUE(runs == plain.runs);
  });
  const std::string theirs = plain.size == 0 ? ours : checksum + ListOf(plain.size, plain.runs);
  for (const std::string& encoded : {ours, theirs}) {
    ASSERT_OK_AND_ASSIGN(const Delta delta, Delta::Parse(BytesIn(encoded), width, before.size()));
    Misaligned values(old, misalignment);
    ASSERT_TRUE(delta.ApplyTo(TwoPieces(values.span(), width)));
    ASSERT_EQ(std::memcmp(values.span().data(), now.data(), now.size()), 0);
  }
}

class DeltaTest : public ::testing::TestWithParam<size_t> {
 protected:
  Elements Random(size_t count) {
    Elements elements(count);
    for (uint64_t& element : elements) element = random_();
    return elements;
  }

  const size_t width_ = GetParam();
  std::mt19937_64 random_{GetParam()};
};

TEST_P(DeltaTest, RoundTripsAtAnyLengthAndAlignment) {
  for (const size_t count : {191, 192, 193, 255, 257, 383, 1000, 4099}) {
    const Elements before = Random(count);
    Elements after = before;
    for (uint64_t& element : after) {
      if (random_() % 16 == 0) element += random_() % 4 == 0 ? random_() : random_() % 21 - 10;
    }
    ++after.front();
    --after.back();
    ExpectRoundTrip(before, after, width_, count % 7);
  }
}

TEST_P(DeltaTest, FindsAChangeInAnyByteOfAnyLane) {
  const Elements before = Random(200);
  for (size_t at = 0; at < before.size(); ++at) {
    Elements after = before;
    after[at] ^= uint64_t{0x80} << (8 * (at / 3 % width_));
    ExpectRoundTrip(before, after, width_, at % 5);
  }
}

TEST_P(DeltaTest, RoundTripsLongGaps) {
  const Elements before(kSpanBytes / width_, 7);
  Elements after = before;
  ++after.back();
  ExpectRoundTrip(before, after, width_, 1);
  size_t at = 0;
  for (const size_t gap : {0, 255, 256, 3839, 3840, 4095, 4096, 65535, 69376}) {
    at += gap;
    if (at < after.size()) ++after[at++];
  }
  ExpectRoundTrip(before, after, width_, 0);
}

TEST_P(DeltaTest, RoundTripsExtremeSteps) {
  const uint64_t half = AllOnes(width_) / 2 + 1;
  const Elements edges = {0, 1, 7, 8, 9, half - 1, half, half + 1, AllOnes(width_)};
  Elements before(1000);
  Elements after(1000);
  for (size_t i = 0; i < edges.size() * edges.size(); ++i) {
    before[i] = edges[i / edges.size()];
    after[i] = edges[i % edges.size()];
  }
  ExpectRoundTrip(before, after, width_, 3);
}

TEST_P(DeltaTest, NoChangeTakesTwelveBytesAndNoiseHasNoDelta) {
  const Elements elements = Random(1000);
  ExpectRoundTrip(elements, elements, width_, 0);
  const RawBytes bytes = Packed(elements, width_);
  EXPECT_EQ(EncodeDelta(bytes, bytes, width_).value_or("").size(), 12);
  EXPECT_FALSE(EncodeDelta(bytes, Packed(Random(1000), width_), width_));
  EXPECT_FALSE(EncodeDelta(RawBytes(width_), RawBytes(width_), width_));
  EXPECT_FALSE(EncodeDelta({}, {}, width_));
}

TEST_P(DeltaTest, AWrongBaseIsLeftAsItWas) {
  const Elements before = Random(1000);
  Elements after = before;
  after[10] += AllOnes(width_) / 2 + 1;
  after[900] -= 3;
  const auto encoded = EncodeDelta(Packed(before, width_), Packed(after, width_), width_);
  ASSERT_OK_AND_ASSIGN(const Delta delta, Delta::Parse(BytesIn(encoded.value()), width_, 1000));
  EXPECT_TRUE(delta.Touches(10, 1) && delta.Touches(0, 11) && delta.Touches(900, 100));
  EXPECT_FALSE(delta.Touches(0, 10) || delta.Touches(11, 889) || delta.Touches(901, 99));

  Elements edited = before;
  ++edited[500];
  for (const Elements& base : {edited, after}) {
    RawBytes values = Packed(base, width_);
    EXPECT_FALSE(delta.ApplyTo(TwoPieces(values, width_)));
    EXPECT_TRUE(values == Packed(base, width_));
  }
}

INSTANTIATE_TEST_SUITE_P(Widths, DeltaTest, ::testing::Values(1, 2, 4, 8));

TEST(MalformedDeltaTest, EachFaultInAListIsRefused) {
  using std::string_literals::operator""s;
  const auto parse = [](const std::string& list) { return Changes::Parse(BytesIn(list), 2, 5000); };
  const std::string sound = ListOf(1, "\5\1");
  ASSERT_OK(parse(sound));
  ASSERT_OK(parse(ListOf(1, "\x87\xff\4\0\0\0"s)));  // At the last element.

  // A frame's magic number and header, and then its one block, which is raw.
  const auto framed = [](const std::string& header, const std::string& block = "\x11\0\0\5\1"s) {
    return LittleEndian(1, 4) + LittleEndian(ZSTD_MAGICNUMBER, 4) + header + block;
  };
  ASSERT_OK(parse(framed("\x20\2")));

  const std::vector<std::pair<std::string, std::string>> cases = {
      {"\1\0\0"s, "cut short"},
      {ListOf(5001, std::string(10002, '\0')), "more than there are elements"},
      {LittleEndian(1, 4), "not one zstd frame"},
      {LittleEndian(0, 4) + "x", "not one zstd frame"},
      {LittleEndian(1, 4) + "this is no frame", "not one zstd frame"},
      {sound.substr(0, sound.size() - 1), "not one zstd frame"},
      {sound + "x", "not one zstd frame"},
      {sound + sound.substr(4), "not one zstd frame"},
      {framed("\0\0"s), "not one zstd frame"},  // It states no size.
      {framed("\xe0" + LittleEndian(uint64_t{1} << 40, 8)), "not one zstd frame"},
      {ListOf(1, std::string(kSpanBytes, '\0')), "not one zstd frame"},
      {framed("\x20\3"), "damaged"},
      {framed("\x20\1"), "damaged"},
      {ListOf(0, ""), "wrong size"},
      {ListOf(2, "\5\1"), "wrong size"},
      {ListOf(1, "\5\1\1"), "wrong size"},
      {ListOf(1, "\5\xf1\1"), "wrong size"},  // Half of a long gap.
      {ListOf(1, "\5\x0f\1"), "wrong size"},  // Half of a long step.
      {ListOf(1, "\x88\xf1\4\0"s), "past the last"},
      {ListOf(1, "\xff\xf1\xff\xff"), "past the last"},
      {ListOf(2, "\0\0\xa1\xa1"s), "past the last"},
  };
  for (size_t index = 0; index < cases.size(); ++index) {
    const auto& [list, complaint] = cases[index];
    EXPECT_THAT(parse(list), FailsWith(InvalidArgument.code, complaint)) << "case " << index;
  }
}

TEST(MalformedDeltaTest, ADeltaMustBeWholeAndSmallerThanAtMostOneSpan) {
  const std::string unchanged(12, '\0');
  EXPECT_OK(Delta::Parse(BytesIn(unchanged), 2, 7));
  EXPECT_OK(Delta::Parse(BytesIn(unchanged), 2, kSpanBytes / 2));
  for (const uint64_t count : Elements{0, 6, kSpanBytes / 2 + 1, (uint64_t{1} << 63) + 100}) {
    EXPECT_THAT(Delta::Parse(BytesIn(unchanged), 2, count),
                FailsWith(InvalidArgument.code, "at most 1 MiB"));
  }
  for (size_t size = 0; size < unchanged.size(); ++size) {
    EXPECT_THAT(Delta::Parse(BytesIn(unchanged).first(size), 2, 100),
                FailsWith(InvalidArgument.code, "cut short"));
  }
}

}  // namespace
}  // namespace stepwell::testing
