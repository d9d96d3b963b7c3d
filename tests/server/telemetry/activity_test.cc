#include "server/telemetry/activity.h"

#include <gtest/gtest.h>

#include <string>

#include "stepwell/v1/service.pb.h"

namespace stepwell::server {
namespace {

void TakeStep(Activity& activity, uint64_t step, absl::Duration time, double loss = 0) {
  v1::Outcome outcome;
  outcome.set_step(step);
  (*outcome.mutable_scalars())["loss"] = loss;
  activity.AddStep({.compute = time, .outcome = &outcome});
}

void BeLast(Activity& activity, const std::string& worker) {
  activity.AddStep({.compute = absl::Seconds(1),
                    .wait = absl::Seconds(3),
                    .last_worker = worker,
                    .last_worker_delay = absl::Seconds(3)});
}

TEST(Activity, QuickStepsShareAPoint) {
  Activity activity;
  for (int step = 1; step <= 5; ++step) TakeStep(activity, step, absl::Milliseconds(250), step);
  ASSERT_EQ(activity.history().size(), 2U);
  EXPECT_EQ(activity.history().front().last_step, 4U);
  EXPECT_EQ(activity.history().front().loss, 1 + 2 + 3 + 4);
}

TEST(Activity, HistoryKeepsTheLatestAndForgetsWhatARestoreUndid) {
  Activity activity;
  for (int step = 1; step <= 1000; ++step) TakeStep(activity, step, absl::Seconds(1));
  EXPECT_EQ(activity.history().size(), Activity::kMostPoints);
  EXPECT_EQ(activity.history().front().last_step, 701U);
  TakeStep(activity, 702, absl::Seconds(1));
  EXPECT_EQ(activity.history().size(), 2U);
}

TEST(Activity, BlameMovesToWhoeverIsSlowNow) {
  Activity activity;
  for (const char* worker : {"a", "b"}) {
    for (int step = 0; step < 300; ++step) BeLast(activity, worker);
  }
  const auto stragglers = activity.Stragglers();
  ASSERT_EQ(stragglers.size(), 2U);
  EXPECT_EQ(stragglers[0].seconds, 900);
  EXPECT_NEAR(stragglers[0].recent_share, 0, 0.01);
  EXPECT_NEAR(stragglers[1].recent_share, 0.75, 0.01);
}

TEST(Activity, WorkersThatKeepChangingTheirNamesTakeBoundedMemory) {
  Activity activity;
  for (int worker = 0; worker < 1100; ++worker) BeLast(activity, std::to_string(worker));
  EXPECT_EQ(activity.Stragglers().size(), Activity::kMostWorkers);
}

}  // namespace
}  // namespace stepwell::server
