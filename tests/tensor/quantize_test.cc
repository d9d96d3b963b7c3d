#include "tensor/quantize.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <vector>

namespace stepwell {
namespace {

std::vector<float> ThroughInt8(std::vector<float> values) {
  std::vector<std::byte> bytes(QuantizedBytes(values.size()));
  Quantize(values, bytes);
  Dequantize(bytes, values);
  return values;
}

TEST(Quantize, RoundsToNearestEven) {
  EXPECT_THAT(ThroughInt8({127, 0.5, 1.5, -2.5, 3.4}), ::testing::ElementsAre(127, 0, 2, -2, 3));
}

TEST(Quantize, EachBlockHasAScaleOfItsOwn) {
  std::vector<float> values(2 * kQuantBlock + 1);
  values[kQuantBlock] = 127 * 0x1p40F;
  values.back() = -127 * 0x1p-40F;
  EXPECT_EQ(ThroughInt8(values), values);
}

TEST(Quantize, AValueThatIsNotFiniteIsNotHidden) {
  EXPECT_TRUE(std::isnan(ThroughInt8({1, std::numeric_limits<float>::infinity()})[1]));
  EXPECT_TRUE(std::isnan(ThroughInt8({std::numeric_limits<float>::quiet_NaN(), 1})[0]));
}

}  // namespace
}  // namespace stepwell
