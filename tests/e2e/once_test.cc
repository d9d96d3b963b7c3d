// A push counts at most once, and exactly once when acknowledged, across retries and restarts.

#include "tests/e2e/harness.h"
#include "tests/e2e/raw_call.h"

namespace stepwell::testing {
namespace {

constexpr const char* kFirstPush = "slices { name: 'w' floats: 2 } push { sequence: 1 }";
constexpr const char* kSecondPush = "slices { name: 'w' floats: 20 } push { sequence: 2 }";

// Sends a push, and hangs up without reading the reply once it has made `step`.
void PushAndLoseTheReply(const TestServer& server, const RawWorker& worker, const std::string& push,
                         uint64_t step) {
  const RawCall call = worker.Start("Step", push);
  ASSERT_TRUE(Eventually([&] { return server.Status().global_step == step; }));
}

TEST(Once, TheResendAfterALostReplyDoesNotJoinTheNextRound) {
  const TestServer server;
  std::vector<Model> workers = server.CreateSync(2, {{"w", {0}}});
  const RawWorker unlucky(server.address(), "0");
  PendingReply other = server.Stage(workers[1], {{"w", {4}}});
  PushAndLoseTheReply(server, unlucky, kFirstPush, 1);
  Must(other.get());
  other = server.Stage(workers[1], {{"w", {40}}});

  const RawUpdate resent = Must(unlucky.Push(kFirstPush));

  EXPECT_EQ(resent.outcome_step, 1);
  EXPECT_TRUE(resent.applied);
  EXPECT_EQ(resent.tensors, (Tensors{{"w", {-3}}}));
  EXPECT_EQ(Must(unlucky.Push(kSecondPush)).tensors, (Tensors{{"w", {-33}}}));
  EXPECT_EQ(Must(other.get()).global_step, 2);
}

TEST(Once, AResendIntoTheOpenRoundWeighsOnce) {
  const TestServer server;
  std::vector<Model> workers = server.CreateSync(2, {{"w", {0}}});
  const RawWorker impatient(server.address(), "0");
  {
    const RawCall broken = impatient.Start("Step", kFirstPush);
    server.AwaitPush("0");
  }
  RawCall resend = impatient.Start("Step", kFirstPush);
  ASSERT_THAT(Must(resend.Read()), ::testing::HasSubstr("waiting"));

  Must(Step(workers[1], {{"w", {4}}}));

  const RawUpdate update = Must(resend.ReadUpdate());
  EXPECT_EQ(update.step, 1);
  EXPECT_EQ(update.tensors, (Tensors{{"w", {-3}}}));
}

TEST(Once, CopiesOfOnePushThatRaceAreAppliedOnce) {
  const TestServer server;
  server.Create({{"w", {0}}});
  const RawWorker worker(server.address());
  std::vector<RawCall> copies;
  copies.reserve(8);
  while (copies.size() < 8)
    copies.push_back(worker.Start("Step", "slices { name: 'w' floats: 2 }"));

  for (RawCall& copy : copies) copy.Send("push { sequence: 1 }");

  for (RawCall& copy : copies) EXPECT_EQ(Must(copy.ReadUpdate()).outcome_step, 1);
  EXPECT_EQ(server.Read(), (Tensors{{"w", {-2}}}));
}

TEST(Once, AResendIsRecognizedFromTheJournalAndFromASnapshot) {
  TestServer server;
  server.Create({{"w", {0}}});
  const RawWorker worker(server.address());
  PushAndLoseTheReply(server, worker, kFirstPush, 1);

  server.Restart();
  EXPECT_EQ(Must(worker.Push(kFirstPush)).outcome_step, 1);
  ASSERT_EQ(server.Terminate(), 0);
  server.Restart();
  EXPECT_EQ(Must(worker.Push(kFirstPush)).outcome_step, 1);

  EXPECT_EQ(server.Read(), (Tensors{{"w", {-2}}}));
}

TEST(Once, ASkipIsAPush) {
  TestServer server;
  server.Create({{"w", {0}}});
  const RawWorker worker(server.address());
  const std::string skip = "push { sequence: 1 skip: true }";
  PushAndLoseTheReply(server, worker, skip, 1);
  server.Restart();

  const RawUpdate resent = Must(worker.Push(skip));

  EXPECT_EQ(resent.step, 1);
  EXPECT_FALSE(resent.applied);
}

TEST(Once, APushThatIsOvertakenByItsSuccessorIsRefused) {
  const TestServer server;
  server.Create({{"w", {0}}});
  const RawWorker worker(server.address());
  Must(worker.Push(kFirstPush));
  Must(worker.Push(kSecondPush));

  EXPECT_THAT(worker.Push(kFirstPush), FailsWith(InvalidArgument.code, "worker \"0\""));

  EXPECT_EQ(server.Read(), (Tensors{{"w", {-22}}}));
}

TEST(Once, ARestartedWorkerFencesItsOldSelfAndDropsItsPush) {
  const TestServer server;
  std::vector<Model> workers = server.CreateSync(2, {{"w", {0}}});
  Model old_self = std::move(workers[0]);
  PendingReply dropped = server.Stage(old_self, {{"w", {100}}}, {.cursor = "dropped"});

  workers[0] = server.Resume("0");

  EXPECT_THAT(dropped.get(), FailsWith(Fenced.code, "\"0\""));
  EXPECT_EQ(workers[0].cursor(), std::nullopt);
  PendingReply other = server.Stage(workers[1], {{"w", {4}}});
  Must(Step(workers[0], {{"w", {2}}}));
  Must(other.get());
  EXPECT_EQ(server.Read(), (Tensors{{"w", {-3}}}));
}

TEST(Once, AWorkerThatReopensDuringItsStepFindsItCommittedOrDropped) {
  const TestServer server;
  const Floats minus_ones(kFloatsPerMiB, -1);
  server.Create({{"w", Floats(minus_ones.size())}});
  for (uint64_t race = 0; race < 20; ++race) {
    const uint64_t next = server.Status().global_step + 1;
    RawCall old_self = RawWorker(server.address())
                           .Start("Step",
                                  absl::StrCat("slices { count: ", minus_ones.size(),
                                               " } push { sequence: 1 cursor: '", next, "' }"),
                                  minus_ones);

    const Model new_self = server.Resume();

    old_self.Finish().IgnoreError();
    const uint64_t step = server.Status().global_step;
    EXPECT_EQ(new_self.global_step(), step);
    EXPECT_EQ(new_self.cursor().value_or("0"), std::to_string(step));
    EXPECT_TRUE(IsAll(new_self.params().at("w"), static_cast<float>(step)));
  }
}

TEST(Once, AFencedSessionStaysFencedAfterKill) {
  TestServer server;
  server.Create({{"w", {0}}});
  const RawWorker old_self(server.address());
  const RawWorker new_self(server.address());

  server.Restart();

  EXPECT_THAT(old_self.Push(kFirstPush), FailsWith(Fenced.code, "\"0\""));
  EXPECT_THAT(old_self.Start("Close", "").Finish(), FailsWith(Fenced.code, "\"0\""));
  EXPECT_EQ(Must(new_self.Push(kFirstPush)).step, 1);
}

TEST(Once, ALatePushDoesNotLandInARestoredModel) {
  const TestServer server;
  server.Create({{"w", {0}}});
  Must(server.client().Checkpoint("m", "start"));
  RawCall late = RawWorker(server.address()).Start("Step", kFirstPush);
  Must(late.ReadUpdate());
  late.Send("slices { name: 'w' floats: 100 }");

  Must(server.client().Restore("m", "start"));
  server.Resume();

  EXPECT_THAT(late.Send("push { sequence: 2 }").ReadUpdate(), FailsWith(RolledBack.code, "\"m\""));
  EXPECT_EQ(server.Read(), (Tensors{{"w", {0}}}));
}

TEST(Once, ALatePushDoesNotLandInANewModelOfTheSameName) {
  const TestServer server;
  server.Create({{"w", {0}}});
  const RawWorker late(server.address());
  Must(server.client().Delete("m"));
  EXPECT_THAT(late.Push(kFirstPush), FailsWith(NotFound.code, "\"m\""));

  server.Create({{"w", {5}}});
  server.Resume();

  EXPECT_THAT(late.Push(kFirstPush), FailsWith(NotFound.code, "deleted"));
  EXPECT_EQ(server.Read(), (Tensors{{"w", {5}}}));
}

TEST(Once, ARetriedCheckpointIsNotAClash) {
  TestServer server;
  Model worker = server.Create({{"w", {0}}});
  const auto checkpoint = [&](int id) {
    return RawCall(server.address(), "CreateCheckpoint")
        .Send(absl::StrCat("model: 'm' name: 'c' request_id: ", id))
        .Read();
  };
  const std::string first = Must(checkpoint(7));
  Must(Step(worker, {{"w", {1}}}));
  server.Restart();

  EXPECT_EQ(Must(checkpoint(7)), first);
  EXPECT_THAT(checkpoint(8), FailsWith(AlreadyExists.code, "\"c\""));
  EXPECT_EQ(server.Read("m", "c"), (Tensors{{"w", {0}}}));
}

TEST(Once, ARetriedRestoreDoesNotUndoTheStepsSince) {
  TestServer server;
  server.Create({{"w", {0}}});
  Must(server.client().Checkpoint("m", "c"));
  const auto restore = [&] {
    return Must(
        RawCall(server.address(), "Restore").Send("model: 'm' name: 'c' request_id: 7").Read());
  };
  const std::string first = restore();
  Model worker = server.Resume();
  Must(Step(worker, {{"w", {1}}}));
  server.Restart();

  EXPECT_EQ(restore(), first);
  EXPECT_EQ(Must(Step(worker, {{"w", {1}}})).global_step, 2);
}

}  // namespace
}  // namespace stepwell::testing
