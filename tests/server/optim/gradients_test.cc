// Gradient kernels and clipping.

#include <gmock/gmock.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <limits>
#include <vector>

#include "server/optim/clipping.h"
#include "server/optim/gradient_kernels.h"
#include "tensor/chunks.h"
#include "tests/server/optim/fixtures.h"
#include "tests/support/simd_targets.h"
#include "tests/support/status_matchers.h"

namespace stepwell::optim {
namespace {

using ::testing::ElementsAre;
using testing::FailsWith;
using testing::ForEachSimdTarget;
using ::testing::IsEmpty;
using testing::Misaligned;
using testing::SameBits;
using Floats = std::vector<float>;
using Doubles = std::vector<double>;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

// Calls `body(count, offset, random)` for every target, length and alignment.
template <typename Body>
void ForEachLayout(Body body) {
  ForEachSimdTarget([&] {
    std::mt19937 random(1);
    for (size_t count = 0; count <= 100; ++count) {
      for (size_t offset = 0; offset < 4; ++offset) body(count, offset, random);
    }
    body(kChunkElements, 1, random);
  });
}

TEST(GradientKernels, MatchPlainArithmetic) {
  ForEachLayout([](size_t count, size_t offset, std::mt19937& random) {
    Floats expected = WideRangingFloats(count, random);
    const Floats other = WideRangingFloats(count, random);
    Misaligned values(expected, offset);

    Scale(values.span(), 0.7F);
    for (float& value : expected) value *= 0.7F;
    ASSERT_TRUE(SameBits(values.span(), expected));

    AddScaled(values.span(), Misaligned(other, 3 - offset).span(), 0.3F);
    for (size_t i = 0; i < count; ++i) expected[i] += 0.3F * other[i];
    ASSERT_TRUE(SameBits(values.span(), expected));

    Clamp(values.span(), 0.4F);
    for (float& value : expected) value = std::clamp(value, -0.4F, 0.4F);
    ASSERT_TRUE(SameBits(values.span(), expected));
  });
}

TEST(Clamp, DoesNotHideANaN) {
  ForEachSimdTarget([] {
    Floats values(19, kNaN);
    Clamp(values, 1);
    EXPECT_TRUE(SameBits(values, Floats(19, kNaN)));
  });
}

TEST(SumOfSquares, AddsInAFixedOrder) {
  ForEachLayout([](size_t count, size_t offset, std::mt19937& random) {
    Floats values = RandomFloats(count, random);
    for (float& value : values) value *= value * value;  // Spread out, so that sums round.
    Doubles sums(32);
    for (size_t i = 0; i < count; ++i) sums[i % 32] += double{values[i]} * values[i];
    for (size_t half = 16; half > 0; half /= 2) {
      for (size_t i = 0; i < half; ++i) sums[i] += sums[i + half];
    }
    ASSERT_EQ(SumOfSquares(Misaligned(values, offset).span()), sums[0]);
  });
}

TEST(SumOfSquares, IsFiniteExactlyWhenEveryValueIs) {
  ForEachSimdTarget([] {
    EXPECT_TRUE(std::isfinite(SumOfSquares(Floats(kChunkElements, FLT_MAX))));
    for (const float bad : {kInfinity, -kInfinity, kNaN}) {
      for (size_t i = 0; i < 70; ++i) {
        Floats values(70, 1);
        values[i] = bad;
        EXPECT_FALSE(std::isfinite(SumOfSquares(values))) << bad << " at " << i;
      }
    }
  });
}

TEST(SumsOfSquares, AddEachRowInAFixedOrder) {
  ForEachLayout([](size_t width, size_t offset, std::mt19937& random) {
    Floats values = RandomFloats(3 * width, random);
    for (float& value : values) value *= value * value;
    Doubles sums(3);
    SumsOfSquares(Misaligned(values, offset).span(), sums);
    for (size_t row = 0; row < sums.size(); ++row) {
      Doubles parts(8);
      for (size_t i = 0; i < width; ++i) {
        parts[i % 8] += double{values[row * width + i]} * values[row * width + i];
      }
      for (size_t half = 4; half > 0; half /= 2) {
        for (size_t i = 0; i < half; ++i) parts[i] += parts[i + half];
      }
      ASSERT_EQ(sums[row], parts[0]);
    }
  });
}

TEST(RoundStochastically, GivesANeighbourWithNoBiasAndTheSameOnEveryTarget) {
  struct Case {
    DType dtype;
    float below;
    float gap;
  };
  for (const Case each : {Case{DType::kBF16, 1, 0x1p-7F}, Case{DType::kF16, -3, -0x1p-9F},
                          Case{DType::kF16, 0, 0x1p-24F}}) {
    Floats first;
    ForEachSimdTarget([&] {
      Floats values(10'001, each.below + each.gap / 4);
      values[0] = each.below;
      ASSERT_TRUE(RoundStochastically(values, each.dtype, 7));
      EXPECT_EQ(values[0], each.below);
      const auto raised = std::ranges::count(values, each.below + each.gap);
      EXPECT_EQ(raised + std::ranges::count(values, each.below), values.size());
      EXPECT_NEAR(raised, 2500, 150);
      if (first.empty()) first = values;
      EXPECT_TRUE(SameBits(values, first));
    });
  }
}

TEST(RoundStochastically, SaysIfAValueLeavesTheRange) {
  Floats values = {1, 65504};
  EXPECT_TRUE(RoundStochastically(values, DType::kF16, 7));
  values[0] = -70'000;
  EXPECT_FALSE(RoundStochastically(values, DType::kF16, 7));
}

TEST(Clipping, GlobalNormAddsInOrder) {
  EXPECT_EQ(GlobalNorm({}), 0);
  EXPECT_EQ(GlobalNorm(Doubles{9, 16}), 5);
  Doubles sums(9, 0x1p-53);  // Each is lost when added to 1, but together they are not.
  sums.front() = 1;
  EXPECT_EQ(GlobalNorm(sums), 1);
  std::reverse(sums.begin(), sums.end());
  EXPECT_GT(GlobalNorm(sums), 1);
}

TEST(Clipping, ByGlobalNormScalesEveryTensorAlike) {
  v1::Clip clip;
  clip.set_norm(2);
  const auto scale = static_cast<float>(2 / (5 + 1e-6));
  EXPECT_THAT(ClipScales(clip, Doubles{9, 0, 16}), ElementsAre(scale, scale, scale));
  EXPECT_THAT(ClipScales(clip, Doubles{1, 2}), ElementsAre(1, 1));
}

TEST(Clipping, ByTensorNormScalesOnlyTheTensorsOverTheLimit) {
  v1::Clip clip;
  clip.set_tensor_norm(3.5);
  EXPECT_THAT(ClipScales(clip, Doubles{9, 0, 16}),
              ElementsAre(1, 1, static_cast<float>(3.5 / (4 + 1e-6))));
}

TEST(Clipping, HasNoScalesUnlessItIsByNorm) {
  v1::Clip clip;
  EXPECT_THAT(ClipScales(clip, Doubles{9}), IsEmpty());
  clip.set_value(1);
  EXPECT_THAT(ClipScales(clip, Doubles{9}), IsEmpty());
}

TEST(Clipping, LimitMustBePositiveAndFiniteAsAFloat) {
  constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;
  v1::Clip clip;
  EXPECT_OK(ValidateClip(clip));
  for (const double bad : {0.0, -1.0, 1e-60, 1e39, double{kInfinity}, double{kNaN}}) {
    clip.set_norm(bad);
    EXPECT_THAT(ValidateClip(clip), FailsWith(kInvalid, "clip.norm is "));
    clip.set_tensor_norm(bad);
    EXPECT_THAT(ValidateClip(clip), FailsWith(kInvalid, "clip.tensor_norm is "));
    clip.set_value(bad);
    EXPECT_THAT(ValidateClip(clip), FailsWith(kInvalid, "must be above 0 and finite"));
  }
  clip.set_value(0.5);
  EXPECT_OK(ValidateClip(clip));
}

}  // namespace
}  // namespace stepwell::optim
