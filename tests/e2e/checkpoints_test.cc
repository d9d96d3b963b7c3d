// Named and automatic checkpoints, and restoring them.

#include "tests/e2e/harness.h"

namespace stepwell::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::Field;

TEST(Checkpoints, AreListedOldestFirstAndOutliveTheServer) {
  TestServer server;
  Model worker = server.Create({{"w", {0}}});
  for (const char* name : {"z", "a"}) {
    Must(Step(worker, kOne));
    EXPECT_EQ(Must(server.client().Checkpoint("m", name)).global_step, worker.global_step());
  }
  Must(Step(worker, kOne));

  server.Restart();

  EXPECT_THAT(Must(server.client().Checkpoints("m")),
              ElementsAre(Field(&CheckpointInfo::name, "z"), Field(&CheckpointInfo::name, "a")));
  EXPECT_EQ(server.Read("m", "z"), (Tensors{{"w", {-1}}}));
  EXPECT_EQ(server.Read("m", "a"), (Tensors{{"w", {-2}}}));
}

TEST(Checkpoints, ANameIsTakenUntilItIsDeleted) {
  const TestServer server;
  const Client& client = server.client();
  Model worker = server.Create(kOne);
  Must(client.Checkpoint("m", "c"));
  EXPECT_THAT(client.Checkpoint("m", "c"), FailsWith(AlreadyExists.code, "\"c\""));

  Must(client.DeleteCheckpoint("m", "c"));

  EXPECT_THAT(client.DeleteCheckpoint("m", "c"), FailsWith(NotFound.code, "\"c\""));
  EXPECT_THAT(client.Read("m", {.checkpoint = "c"}), FailsWith(NotFound.code, "\"c\""));
  EXPECT_THAT(client.Restore("m", "c"), FailsWith(NotFound.code, "\"c\""));
  EXPECT_OK(Step(worker, kOne));
  EXPECT_OK(client.Checkpoint("m", "c"));
}

TEST(Checkpoints, RestoringBringsBackOptimizerStateCursorsAndTheListOfTensors) {
  const TestServer server;
  Model worker = server.Create(kOne, {.optimizer = Adam{.lr = 0.1}});
  Must(Step(worker, {{"w", {3}}}, {.cursor = "batch 1"}));
  Must(server.client().Checkpoint("m", "c"));
  Must(Step(worker, {{"w", {-2}}}, {.cursor = "batch 2"}));
  const Tensors after_two_steps = server.Read();
  Must(worker.Add(AsParams({{"head", {0}}})));

  const Restored restored = Must(server.client().Restore("m", "c"));

  EXPECT_EQ(restored.global_step, 1);
  EXPECT_GT(restored.generation, worker.generation());
  EXPECT_THAT(Step(worker, kOne), FailsWith(RolledBack.code, "\"m\""));
  worker = server.Resume();
  EXPECT_EQ(worker.cursor(), "batch 1");
  Must(Step(worker, {{"w", {-2}}}));
  EXPECT_EQ(server.Read(), after_two_steps);
}

TEST(Checkpoints, ARestoreCanBeUndone) {
  const TestServer server;
  Model worker = server.Create({{"w", {0}}});
  Must(server.client().Checkpoint("m", "start"));
  Must(Step(worker, kOne));
  const Restored mistake = Must(server.client().Restore("m", "start"));

  const Restored undone = Must(server.client().Restore("m", mistake.saved_as));

  EXPECT_EQ(undone.global_step, 1);
  EXPECT_NE(undone.saved_as, mistake.saved_as);
  EXPECT_EQ(server.Read(), (Tensors{{"w", {-1}}}));
}

TEST(Checkpoints, RestoringDropsTheOpenRoundAndAwaitsEveryWorkerAgain) {
  const TestServer server;
  std::vector<Model> workers = server.CreateSync(2, {{"w", {0}}});
  PendingReply dropped = server.Stage(workers[0], {{"w", {100}}});
  Must(server.client().Checkpoint("m", "start"));

  Must(server.client().Restore("m", "start"));

  EXPECT_THAT(dropped.get(), FailsWith(RolledBack.code, "\"m\""));
  workers[1] = server.Resume("1");
  PendingReply waiting = server.Stage(workers[1], kOne);
  workers[0] = server.Resume("0");
  Must(Step(workers[0], {{"w", {3}}}));
  Must(waiting.get());
  EXPECT_EQ(server.Read(), (Tensors{{"w", {-2}}}));
}

TEST(Checkpoints, OnlyTheNewestAutomaticOnesAreKeptAndNamedOnesAreLeftAlone) {
  const TestServer server({"--checkpoint-every", "30ms", "--keep-checkpoints", "2"});
  Model worker = server.Create({{"w", {0}}});
  Must(server.client().Checkpoint("m", "mine"));
  const auto automatic_steps = [&] {
    std::vector<uint64_t> steps;
    for (const CheckpointInfo& kept : Must(server.client().Checkpoints("m"))) {
      if (kept.automatic) steps.push_back(kept.global_step);
    }
    return steps;
  };

  for (uint64_t step = 1; step <= 4; ++step) {
    Must(Step(worker, kOne));
    ASSERT_TRUE(
        Eventually([&] { return ::testing::Value(automatic_steps(), ::testing::Contains(step)); }));
  }

  EXPECT_TRUE(Eventually([&] { return automatic_steps() == std::vector<uint64_t>{3, 4}; }));
  EXPECT_EQ(server.Read("m", "mine"), (Tensors{{"w", {0}}}));
}

}  // namespace
}  // namespace stepwell::testing
