#include <gtest/gtest.h>

#include "base/errors.h"
#include "tests/server/rounds/fixture.h"

namespace stepwell::server {
namespace {

using ::testing::ElementsAre;
using testing::FailsWith;

// Leases last 10 seconds.
class Leased : public Rounds {
 protected:
  void Join(std::initializer_list<std::string> workers) {
    for (const std::string& worker : workers) ASSERT_OK(Open(worker, mode_));
  }

  void PushAll(std::initializer_list<std::string> workers) {
    for (const std::string& worker : workers) ASSERT_OK(Push(worker));
  }

  static v1::Push From(uint64_t step) {
    v1::Push push;
    push.mutable_held()->set_generation(1);
    push.mutable_held()->set_step(step);
    return push;
  }

  v1::Mode mode_;
};

class Elastic : public Leased {
 protected:
  Elastic() {
    mode_.mutable_elastic()->set_min_workers(2);
    mode_.mutable_elastic()->set_grace(1);
  }
};

class Async : public Leased {
 protected:
  v1::Mode::Async& options_ = *mode_.mutable_asynchronous();
};

TEST_F(Elastic, ARoundClosesAtOnceWhenEveryLiveWorkerHasPushed) {
  Join({"a", "b", "c"});
  PushAll({"a", "b"});
  EXPECT_EQ(step(), 0);
  PushAll({"c"});
  EXPECT_EQ(step(), 1);
}

TEST_F(Elastic, GraceRunsFromThePushThatMakesTheQuorum) {
  Join({"a", "b", "c", "d"});
  PushAll({"a"});
  Pass(5);
  PushAll({"b"});
  Pass(0.5);
  PushAll({"c"});
  EXPECT_EQ(coordinator_.GraceLeft(), absl::Seconds(0.5));
  EXPECT_EQ(coordinator_.DescribeAwaited(), R"(worker "d" to push)");
  Pass(0.5);
  EXPECT_THAT(coordinator_.OutcomeFor("a").contributors(), ElementsAre("a", "b", "c"));
}

TEST_F(Elastic, ALatePushIsTurnedAwayAndALateSkipIsNot) {
  Join({"a", "b", "c"});
  PushAll({"a", "b"});
  Pass(1);
  v1::Push late = From(0);
  ASSERT_OK(Push("c", late));
  EXPECT_EQ(turned_away_.value_or(v1::Outcome()).staleness(), 1);
  EXPECT_TRUE(coordinator_.round().empty());
  late.set_skip(true);
  ASSERT_OK(Push("c", late));
  EXPECT_EQ(coordinator_.round().size(), 1);
}

TEST_F(Elastic, OnlyAHeartbeatKeepsABusyWorkerAwaited) {
  Join({"a", "b", "busy", "dead"});
  Pass(9, {"busy"});
  Pass(9);
  PushAll({"a", "b"});
  EXPECT_EQ(coordinator_.DescribeAwaited(), R"(worker "busy" to push)");
  PushAll({"busy"});
  EXPECT_EQ(step(), 1);
}

TEST_F(Elastic, AFinishedWorkerLowersTheQuorumAndALapsedOneDoesNot) {
  Join({"a", "b"});
  PushAll({"a"});
  Pass(100);
  EXPECT_EQ(coordinator_.DescribeAwaited(), "1 more worker to join");
  Close("b");
  EXPECT_EQ(step(), 1);
}

TEST_F(Elastic, ANewRunNeedsItsWholeQuorumAgain) {
  Join({"a", "b"});
  Close("a");
  Close("b");
  EXPECT_TRUE(coordinator_.finished());
  Join({"a"});
  PushAll({"a"});
  Pass(5);
  EXPECT_EQ(step(), 0);
}

TEST_F(Elastic, AWorkerThatOutlivesTheOthersResumesTheirRun) {
  Join({"a", "b"});
  Close("a");
  Pass(100);
  EXPECT_TRUE(coordinator_.finished());
  Join({"b"});
  PushAll({"b"});
  EXPECT_EQ(step(), 1);
}

TEST_F(Elastic, ARestoreDoesNotFinishTheJob) {
  Join({"a", "b"});
  Close("a");
  coordinator_.EndSessions();
  Restart();
  Pass(0);
  Pass(9);
  EXPECT_FALSE(coordinator_.finished());
  Pass(2);
  EXPECT_TRUE(coordinator_.finished());
}

TEST_F(Elastic, EveryWorkerHasAWholeLeaseAfterARestart) {
  Join({"a", "b", "c"});
  Pass(100);
  Restart();
  PushAll({"a", "b"});
  EXPECT_EQ(coordinator_.DescribeAwaited(), R"(worker "c" to push)");
}

TEST_F(Elastic, ANewcomerTakesTheSeatOfALapsedWorkerOnceThereAreNoMore) {
  Join({"a", "b", "c", "d", "e"});
  EXPECT_THAT(Open("f", mode_), FailsWith(ResourceExhausted.code, "5 live workers"));
  Pass(100, {"a", "b", "d", "e"});
  Join({"f"});
  EXPECT_THAT(coordinator_.roster().Joined(), ElementsAre("a", "b", "d", "e", "f"));
}

TEST_F(Elastic, TheKindOfModeChangesOnlyWhenNobodyElseIsLive) {
  Join({"a", "b"});
  EXPECT_THAT(Open("a", 1), FailsWith(InvalidArgument.code, "cannot change to Sync(1)"));
  Pass(100);
  ASSERT_OK(Open("a", 1));
  PushAll({"a"});
  EXPECT_EQ(step(), 1);
}

TEST_F(Async, EachPushIsAStepAndKnowsItsStalenessAfterARestart) {
  Join({"a", "b"});
  PushAll({"a", "a"});
  ASSERT_OK(Push("b", From(0)));
  PushAll({"a"});
  Restart();
  EXPECT_EQ(coordinator_.OutcomeFor("b").step(), 3);
  EXPECT_EQ(coordinator_.OutcomeFor("b").staleness(), 2);
}

TEST_F(Async, APushThatWasTurnedAwayStaysSoWhenTheBoundIsRaised) {
  options_.set_max_staleness(1);
  Join({"a", "b"});
  PushAll({"a"});
  ASSERT_OK(Push("b", From(0)));
  EXPECT_EQ(step(), 2);
  v1::Push stale = From(0);
  ASSERT_OK(Push("b", stale));
  EXPECT_EQ(step(), 2);

  options_.clear_max_staleness();
  Join({"a"});
  stale.set_sequence(sequence_);
  EXPECT_TRUE(coordinator_.TurnAway(sessions_["b"], stale).has_value());
}

TEST_F(Async, StalenessScalesAPushDown) {
  options_.set_staleness_exponent(0.5);
  Join({"a"});
  PushAll({"a", "a", "a"});
  ASSERT_OK(coordinator_.Admit("a", From(0)));
  EXPECT_EQ(coordinator_.round().at("a").scale, 0.5);
}

TEST_F(Async, AFastWorkerIsHeldUntilTheSlowestCatchesUpOrLapses) {
  options_.set_max_ahead(1);
  Join({"fast", "slow"});
  PushAll({"fast"});
  EXPECT_FALSE(coordinator_.IsHeldBack("fast"));
  PushAll({"fast"});
  EXPECT_TRUE(coordinator_.IsHeldBack("fast"));
  EXPECT_EQ(coordinator_.DescribeLaggards(), R"(worker "slow" to catch up)");
  PushAll({"slow"});
  EXPECT_FALSE(coordinator_.IsHeldBack("fast"));
  PushAll({"fast"});
  Pass(100, {"fast"});
  EXPECT_FALSE(coordinator_.IsHeldBack("fast"));
}

TEST_F(Async, ALatecomerNeedNotMakeUpForThePushesBeforeIt) {
  options_.set_max_ahead(1);
  Join({"a"});
  for (int push = 0; push < 20; ++push) PushAll({"a"});
  Join({"b"});
  PushAll({"a"});
  EXPECT_FALSE(coordinator_.IsHeldBack("a"));
  PushAll({"a"});
  EXPECT_TRUE(coordinator_.IsHeldBack("a"));
}

TEST_F(Async, ABufferIsNotLeftWaitingForWorkersThatCannotPush) {
  options_.set_pushes_per_step(2);
  options_.set_max_ahead(0);
  Join({"a"});
  PushAll({"a"});
  EXPECT_EQ(coordinator_.DescribeAwaited(), "1 more worker to join");
  Join({"b", "c"});
  PushAll({"b"});
  EXPECT_EQ(step(), 1);
  PushAll({"c"});  // The others are held back.
  EXPECT_EQ(step(), 2);
  Close("b");
  PushAll({"a"});
  Pass(100);
  EXPECT_EQ(step(), 3);
}

}  // namespace
}  // namespace stepwell::server
