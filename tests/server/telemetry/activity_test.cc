#include "server/telemetry/activity.h"

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "stepwell/v1/service.pb.h"

namespace stepwell::server {
namespace {

// Takes a step of one second, and `delay` more.
void BeLast(Activity& activity, const std::string& worker, double delay = 3) {
  activity.AddStep({.compute = absl::Seconds(1),
                    .wait = absl::Seconds(delay),
                    .last_worker = worker,
                    .last_worker_delay = absl::Seconds(delay)});
}

void BeLastInTurn(Activity& activity, const std::vector<double>& delays) {
  for (const double delay : delays) BeLast(activity, "w", delay);
}

v1::Outcome OutcomeAt(uint64_t step, double loss) {
  v1::Outcome outcome;
  outcome.set_step(step);
  (*outcome.mutable_scalars())["loss"] = loss;
  return outcome;
}

void TakeStep(Activity& activity, uint64_t step, absl::Duration time, double loss = 0) {
  const v1::Outcome outcome = OutcomeAt(step, loss);
  activity.AddStep({.compute = time, .outcome = &outcome});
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
  activity.Resume(/*generation=*/2, OutcomeAt(701, 0));
  TakeStep(activity, 702, absl::Seconds(1));
  EXPECT_EQ(activity.history().size(), 2U);
}

TEST(Activity, ARestoreForgetsAPointThatItUndidInPart) {
  Activity activity;
  TakeStep(activity, 1, absl::Milliseconds(1), 0.111);
  TakeStep(activity, 2, absl::Milliseconds(1), 900);
  activity.Resume(/*generation=*/2, OutcomeAt(1, 0.111));
  EXPECT_TRUE(activity.history().empty());
  EXPECT_EQ(activity.scalars().at("loss"), 0.111);
  EXPECT_EQ(activity.steps(), 2U);
}

TEST(Activity, ARestoreToALaterStepForgetsTheHistoryAndAReloadDoesNot) {
  Activity activity;
  activity.Resume(/*generation=*/1, {});
  TakeStep(activity, 1, absl::Seconds(1), 5);
  activity.Resume(/*generation=*/1, OutcomeAt(1, 5));
  EXPECT_EQ(TotalOf(activity.pace().Stages()), 1);
  activity.Resume(/*generation=*/2, OutcomeAt(9, 7));
  EXPECT_TRUE(activity.history().empty());
}

TEST(Activity, AnOutageIsNotSlowness) {
  const std::vector<std::vector<double>> runs = {
      {0, 30}, {30, 0}, {0, 0, 0, 30, 10}, {0, 30, 0, 0, 0, 0, 30, 0, 0, 0, 0, 0, 30}};
  for (const std::vector<double>& delays : runs) {
    Activity activity;
    BeLastInTurn(activity, delays);
    EXPECT_EQ(activity.Stragglers().at(0).recent_share, 0);
    EXPECT_GE(activity.Stragglers().at(0).seconds, 30);
    EXPECT_EQ(TotalOf(activity.pace().Stages()), 1);
  }
}

TEST(Activity, LongStepsThatKeepComingAreSlowness) {
  const std::vector<std::vector<double>> runs = {{30, 30, 30}, {30, 0, 0, 30, 0, 0, 30}};
  for (const std::vector<double>& delays : runs) {
    Activity activity;
    BeLastInTurn(activity, std::vector<double>(Pace::kMostSteps, 0));
    BeLastInTurn(activity, delays);
    EXPECT_DOUBLE_EQ(activity.Stragglers().at(0).recent_share, 90.0 / 140);
    EXPECT_GT(TotalOf(activity.pace().Stages()), 10);
  }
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
