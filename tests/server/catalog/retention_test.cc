#include "server/catalog/retention.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <string>
#include <vector>

#include "absl/time/time.h"

namespace stepwell::server {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

// A model's checkpoints, each named after its step.
class History {
 public:
  void Add(absl::Duration later, uint64_t step) {
    now_ += later;
    v1::Checkpoint& added = all_.emplace_back();
    added.set_name(std::to_string(step));
    added.set_step(step);
    added.set_created_unix_micros(absl::ToUnixMicros(now_));
  }

  // As the server's timer does.
  void AddAndThin(absl::Duration later, bool short_of_room = false) {
    Add(later, ++steps_);
    for (const std::string& name : SurplusAutomatic(all_, std::nullopt, short_of_room)) {
      std::erase_if(all_, [&](const v1::Checkpoint& each) { return each.name() == name; });
    }
  }

  absl::Duration Age(size_t place) const {
    return now_ - absl::FromUnixMicros(all_.at(place).created_unix_micros());
  }
  const std::vector<v1::Checkpoint>& all() const { return all_; }

 private:
  absl::Time now_ = absl::FromUnixSeconds(1'800'001'234);
  uint64_t steps_ = 0;
  std::vector<v1::Checkpoint> all_;
};

TEST(Retention, AtAnyPaceFewStayAndTheyReachBackADay) {
  std::mt19937 random(1);
  for (const unsigned longest_gap : {1, 10, 60, 300, 3000}) {
    History history;
    history.AddAndThin(absl::ZeroDuration());
    absl::Duration span;
    for (uint64_t step = 2; step < 2000; ++step) {
      const absl::Duration gap = absl::Minutes(1 + random() % longest_gap);
      history.AddAndThin(gap);
      span += gap;
      ASSERT_LE(history.all().size(), kMostThinnedCheckpoints);
      ASSERT_GE(history.Age(0), std::min(span, absl::Hours(24)));
      const size_t newest = std::min<size_t>(step, 3);
      ASSERT_EQ(history.all().at(history.all().size() - newest).step(), step + 1 - newest);
    }
  }
}

TEST(Retention, AtTheUsualPaceGapsGrowWithAge) {
  History history;
  for (int step = 0; step < 300; ++step) {
    history.AddAndThin(absl::Minutes(30));
    ASSERT_LE(history.all().size(), 9U);
    ASSERT_LE(history.Age(0), absl::Hours(32));
    for (size_t place = 1; place < history.all().size(); ++place) {
      const bool recent = history.Age(place - 1) < absl::Hours(4);
      ASSERT_LE(history.Age(place - 1) - history.Age(place), absl::Hours(recent ? 2 : 8));
    }
  }
}

TEST(Retention, AShortDiskCostsOneAtATimeDownToThree) {
  History history;
  for (int step = 0; step < 100; ++step) history.AddAndThin(absl::Minutes(30));
  while (history.all().size() > 3) {
    ASSERT_GE(history.Age(0), absl::Hours(24));
    const size_t before = history.all().size();
    history.AddAndThin(absl::Minutes(1), /*short_of_room=*/true);
    ASSERT_LT(history.all().size(), before);
  }
  history.AddAndThin(absl::Minutes(1), /*short_of_room=*/true);
  EXPECT_EQ(history.all().size(), 3U);
}

TEST(Retention, AGivenNumberKeepsJustTheNewest) {
  History history;
  EXPECT_THAT(SurplusAutomatic(history.all(), std::nullopt, true), IsEmpty());
  for (uint64_t step = 1; step <= 4; ++step) history.Add(absl::Hours(9), step);
  EXPECT_THAT(SurplusAutomatic(history.all(), 1, false), ElementsAre("1", "2", "3"));
  EXPECT_THAT(SurplusAutomatic(history.all(), 4, true), IsEmpty());
}

TEST(Retention, RestoresKeepTheNewestThreeAndTheFurthest) {
  History history;
  EXPECT_THAT(SurplusReplaced(history.all()), IsEmpty());
  for (const uint64_t step : {10, 900, 80, 70, 60, 50}) history.Add(absl::Minutes(1), step);
  EXPECT_THAT(SurplusReplaced(history.all()), ElementsAre("10", "80"));
}

}  // namespace
}  // namespace stepwell::server
