#include "server/rounds/coordinator.h"

#include <gtest/gtest.h>

#include "base/errors.h"
#include "tests/server/rounds/fixture.h"
#include "tests/support/status_matchers.h"

namespace stepwell::server {
namespace {

using ::testing::ElementsAre;
using testing::FailsWith;
using PushState = Coordinator::PushState;

TEST_F(Rounds, AWorkerThatHasNotJoinedIsAwaited) {
  ASSERT_OK(Open("0", 3));
  ASSERT_OK(Open("2", 3));
  ASSERT_OK(Push("0"));
  EXPECT_EQ(coordinator_.DescribeAwaited(), R"(worker "2" to push and worker "1" to join)");
  ASSERT_OK(Push("2"));
  EXPECT_EQ(step(), 0);
}

TEST_F(Rounds, NumbersComeInOrderOfValueAndBeforeNames) {
  for (const char* worker : {"b", "10", "09", "9"}) ASSERT_OK(Open(worker, 4));
  for (const char* worker : {"b", "10", "09", "9"}) ASSERT_OK(Push(worker));
  EXPECT_THAT(coordinator_.OutcomeFor("b").contributors(), ElementsAre("9", "10", "09", "b"));
}

TEST_F(Rounds, ACloseCompletesTheRoundThatWasWaitingForIt) {
  OpenBoth();
  ASSERT_OK(Push("0"));
  Close("1");
  EXPECT_EQ(step(), 1);
  EXPECT_THAT(Push("1"), FailsWith(InvalidArgument.code, "has closed"));
}

TEST_F(Rounds, AnOutcomeOutlivesARestartAndAnOpenPushDoesNot) {
  OpenBoth();
  v1::Push skip;
  skip.set_skip(true);
  ASSERT_OK(Push("0", skip));
  ASSERT_OK(Push("1"));
  ASSERT_OK(Push("1"));
  Restart();
  EXPECT_EQ(coordinator_.Lookup(sessions_["0"], 1).value(), PushState::kCommitted);
  EXPECT_EQ(coordinator_.Lookup(sessions_["1"], 3).value(), PushState::kUnknown);
  EXPECT_FALSE(coordinator_.OutcomeFor("0").applied());
  EXPECT_TRUE(coordinator_.OutcomeFor("1").applied());
}

TEST_F(Rounds, ReopeningFencesTheOlderSessionAndDropsItsPush) {
  OpenBoth();
  ASSERT_OK(Push("0"));
  const v1::Session older = sessions_["0"];
  ASSERT_OK(Open("0"));
  EXPECT_THAT(coordinator_.Lookup(older, 1), FailsWith(Fenced.code, "again elsewhere"));
  ASSERT_OK(Push("1"));
  EXPECT_EQ(step(), 0);
}

TEST_F(Rounds, ANewRunAwaitsEveryoneWhicheverWayItsFirstOpenRacesTheLastClose) {
  for (const bool open_comes_first : {false, true}) {
    OpenBoth();
    const uint64_t start = step();
    Close("0");
    if (!open_comes_first) Close("1");
    ASSERT_OK(Open("0"));
    ASSERT_OK(Push("0"));
    if (open_comes_first) Close("1");
    EXPECT_EQ(step(), start);

    ASSERT_OK(Open("1"));
    ASSERT_OK(Push("1"));
    EXPECT_EQ(step(), start + 1);
    Close("0");
    Close("1");
  }
}

TEST_F(Rounds, AWorkerThatComesBackAndTrainsIsPartOfTheSameRun) {
  OpenBoth();
  Close("0");
  ASSERT_OK(Open("0"));
  ASSERT_OK(Push("0"));
  ASSERT_OK(Push("1"));
  Close("1");
  ASSERT_OK(Push("0"));
  EXPECT_EQ(step(), 2);
}

TEST_F(Rounds, TheModeChangesOnlyWhenNobodyIsWorking) {
  OpenBoth();
  EXPECT_THAT(Open("2"), FailsWith(InvalidArgument.code, "no seat for another"));
  EXPECT_THAT(Open("0", 1), FailsWith(InvalidArgument.code, "cannot change to Sync(1)"));
  coordinator_.EndSessions();
  ASSERT_OK(Open("0", 1));
  ASSERT_OK(Push("0"));
  EXPECT_EQ(step(), 1);
}

TEST_F(Rounds, HyperparametersMustAgreeButADefaultNeedNotBeSpelledOut) {
  OpenBoth();
  v1::Push push;
  v1::Adam& adam = *push.mutable_hyperparameters()->mutable_optimizer()->mutable_adam();
  ASSERT_OK(Push("0", push));
  adam.set_beta1(0.5);
  EXPECT_THAT(Push("1", push), FailsWith(InvalidArgument.code, "optimizer.adam.beta1"));
  adam.set_beta1(0.9);
  ASSERT_OK(Push("1", push));
  EXPECT_EQ(step(), 1);
}

TEST_F(Rounds, AScalarIsAveragedOverThePushesThatHaveIt) {
  OpenBoth();
  v1::Push push;
  (*push.mutable_scalars())["loss"] = 1;
  ASSERT_OK(Push("0", push));
  push.set_weight(3);
  (*push.mutable_scalars())["loss"] = 5;
  (*push.mutable_scalars())["accuracy"] = 0.5;
  ASSERT_OK(Push("1", push));
  const v1::Outcome outcome = coordinator_.OutcomeFor("0");
  EXPECT_EQ(outcome.scalars().at("loss"), 4);
  EXPECT_EQ(outcome.scalars().at("accuracy"), 0.5);
}

}  // namespace
}  // namespace stepwell::server
