#include "server/rpc/traffic.h"

#include <gtest/gtest.h>

#include <deque>

#include "absl/time/clock.h"

namespace stepwell::server {
namespace {

TEST(Traffic, StreamsLeaveLessForWhatCanSpill) {
  MemoryBudget budget(32 << 20);
  Traffic traffic(budget);
  MemoryBudget::Reservation staged(budget);
  {
    const MemoryBudget::Overhead stream(budget, traffic.stream_bytes());
    EXPECT_FALSE(staged.TryGrowIntoSpare(budget.limit() - traffic.frame_bytes()));
  }
  EXPECT_TRUE(staged.TryGrowIntoSpare(budget.limit()));
}

TEST(Traffic, ATurnThatNeverEndsHoldsTheNextUpForOnlyAWhile) {
  MemoryBudget budget(32 << 20);  // For two turns.
  Traffic traffic(budget);
  const absl::Time start = absl::Now();
  std::deque<Traffic::Turn> turns;
  for (int i = 0; i < 3; ++i) turns.emplace_back(traffic);
  EXPECT_GE(absl::Now() - start, absl::Seconds(1));
}

}  // namespace
}  // namespace stepwell::server
