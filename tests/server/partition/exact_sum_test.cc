#include "server/partition/exact_sum.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <random>
#include <vector>

namespace stepwell::server {
namespace {

TEST(ExactSum, KeepsWhatDoublesWouldLose) {
  ExactSum sum;
  sum.Add(1);
  for (int i = 0; i < 1024; ++i) sum.Add(0x1p-60);
  EXPECT_EQ(sum.Rounded(), 1 + 0x1p-50);
}

TEST(ExactSum, HoldsTheLeastAndTheGreatestSquares) {
  for (const double term :
       {0.0, double{FLT_TRUE_MIN} * FLT_TRUE_MIN, 65536.0 * FLT_MAX * FLT_MAX}) {
    ExactSum sum;
    for (int i = 0; i < 4; ++i) sum.Add(term);
    EXPECT_EQ(sum.Rounded(), 4 * term);
  }
}

TEST(ExactSum, DependsOnNeitherOrderNorShards) {
  std::mt19937 random(1);
  std::vector<double> terms(3000);
  for (double& term : terms) term = std::ldexp(random(), static_cast<int>(random() % 80) - 60);
  ExactSum whole;
  for (const double term : terms) whole.Add(term);

  std::ranges::shuffle(terms, random);
  std::array<ExactSum, 3> shards;
  for (const double term : terms) shards[random() % 3].Add(term);
  ExactSum joined;
  for (const ExactSum& shard : shards) ASSERT_TRUE(joined.Add(shard.Serialize()));
  EXPECT_EQ(joined.Rounded(), whole.Rounded());
  EXPECT_FALSE(joined.Add(std::string("short")));
}

}  // namespace
}  // namespace stepwell::server
