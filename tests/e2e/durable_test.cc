// What is acknowledged survives a crash; under snapshot durability, every worker hears what did
// not.

#include "tests/e2e/harness.h"
#include "tests/e2e/raw_call.h"

namespace stepwell::testing {
namespace {

RawUpdate ReadWithState(const TestServer& server) {
  return Must(
      RawCall(server.address(), "Pull").Send("model: 'm' optimizer_state: true").ReadUpdate());
}

TEST(Durable, AnAcknowledgedStepSurvivesKillWithItsOptimizerState) {
  TestServer server;
  const Tensors shapes = {{"b", Floats(3)}, {"w", Floats(kFloatsPerMiB + 5)}};
  Model worker = server.Create(
      Noise(shapes, 0), {.optimizer = AdamW{.amsgrad = true}, .clip = ClipNorm{.max_norm = 1}});
  Must(Step(worker, Noise(shapes, 1)));
  Must(Step(worker, {{"b", {1, 2, 3}}}, {.lr = 0.5}));
  const RawUpdate before = ReadWithState(server);
  ASSERT_TRUE(before.tensors.contains("w/max_exp_avg_sq"));

  // From the journal, from the journal once more, and from the snapshot of a clean stop.
  for (const bool clean : {false, false, true}) {
    if (clean) {
      ASSERT_EQ(server.Terminate(), 0);
    }
    server.Restart();
    const RawUpdate after = ReadWithState(server);
    EXPECT_EQ(after.generation, before.generation);
    EXPECT_EQ(after.step, 2);
    EXPECT_EQ(after.steps, (std::map<std::string, uint64_t>{{"b", 2}, {"w", 1}}));
    EXPECT_EQ(Fingerprint(after.tensors), Fingerprint(before.tensors));
  }
}

TEST(Durable, RecoveryReplaysOnlyWhatTheSnapshotLacks) {
  TestServer server({"--snapshot-every", "50ms"});
  Model worker = server.Create({{"w", {0}}});
  Must(Step(worker, kOne));
  ASSERT_TRUE(Eventually([&] { return server.Status().snapshot_step == 1; }));
  server.Restart({"--snapshot-every", "1h"});
  Must(Step(worker, {{"w", {10}}}));

  server.Restart();

  EXPECT_EQ(server.Read(), (Tensors{{"w", {-11}}}));
}

TEST(Durable, AfterACleanStopAModelStaysOnDiskUntilItIsNeeded) {
  TestServer server;
  Model worker = server.Create({{"w", {0}}});
  Must(Step(worker, kOne));
  ASSERT_EQ(server.Terminate(), 0);
  const auto reserved = [&] { return Must(server.client().Status()).memory_reserved_bytes; };

  server.Restart();

  EXPECT_EQ(server.Status().global_step, 1);
  EXPECT_EQ(reserved(), 0);
  EXPECT_EQ(Must(Step(worker, kOne)).global_step, 2);
  EXPECT_GT(reserved(), 0);
}

TEST(Durable, AModelSurvivesKillBeforeItsFirstStep) {
  TestServer server;
  Model worker = server.Create({{"w", {7}}});

  server.Restart();

  Must(Step(worker, kOne));
  EXPECT_EQ(server.Read(), (Tensors{{"w", {6}}}));
}

TEST(Durable, CursorsBuffersAddedTensorsAndNewHyperparametersSurviveKill) {
  TestServer server;
  const std::vector<int64_t> zero = {0};
  const std::vector<int64_t> large = {(int64_t{1} << 60) + 1};
  server.Create({{"w", {0}}}, {.buffers = {{"count", {}, zero}}});
  Model worker = Must(server.client().Open("m", {}, {.optimizer = SGD{.lr = 4}}));
  Must(worker.Add(AsParams({{"head", {9}}})));
  Must(Step(worker, {{"head", {1}}}, {.buffers = {{"count", large}}, .cursor = "batch 1"}));

  server.Restart();

  Model resumed = server.Resume();
  EXPECT_EQ(resumed.cursor(), "batch 1");
  EXPECT_EQ(std::get<std::span<const int64_t>>(resumed.buffers().at("count"))[0], large[0]);
  Must(Step(resumed, kOne));
  EXPECT_EQ(server.Read(), (Tensors{{"head", {5}}, {"w", {-4}}}));
}

TEST(Durable, AFinishedWorkerStaysFinishedAfterKill) {
  TestServer server;
  std::vector<Model> workers = server.CreateSync(2, {{"w", {0}}});
  Must(workers[1].Close());

  server.Restart();

  EXPECT_EQ(Must(Step(workers[0], kOne)).contributors, std::vector<std::string>{"0"});
}

TEST(Durable, ARestoreAndTheStepsAfterItSurviveKill) {
  TestServer server;
  Model worker = server.Create({{"w", {0}}});
  Must(server.client().Checkpoint("m", "start"));
  for (int i = 0; i < 3; ++i) Must(Step(worker, {{"w", {100}}}));
  const Restored restored = Must(server.client().Restore("m", "start"));
  worker = server.Resume();
  Must(Step(worker, kOne));

  server.Restart();

  EXPECT_EQ(server.Status().generation, restored.generation);
  EXPECT_EQ(server.Read(), (Tensors{{"w", {-1}}}));
  EXPECT_EQ(server.Read("m", restored.saved_as), (Tensors{{"w", {-300}}}));
}

TEST(Durable, ADeletedModelDoesNotReturnAndItsGenerationIsNotReused) {
  TestServer server;
  Model deleted = server.Create({{"w", {0}}});
  Must(Step(deleted, kOne));
  Must(server.client().Checkpoint("m", "kept"));
  Must(server.client().Delete("m"));

  server.Restart();
  EXPECT_TRUE(Must(server.client().Status()).models.empty());
  EXPECT_GT(server.Create({{"w", {5}}}).generation(), deleted.generation());

  server.Restart();
  EXPECT_EQ(server.Read(), (Tensors{{"w", {5}}}));
  EXPECT_TRUE(Must(server.client().Checkpoints("m")).empty());
}

TEST(Durable, WithSnapshotsACleanStopLosesNothing) {
  TestServer server({"--durability", "snapshot"});
  Model worker = server.Create({{"w", {0}}});
  Must(Step(worker, kOne));

  ASSERT_EQ(server.Terminate(), 0);
  server.Restart();

  EXPECT_EQ(Must(Step(worker, kOne)).global_step, 2);
  EXPECT_EQ(server.Read(), (Tensors{{"w", {-2}}}));
}

TEST(Durable, WithSnapshotsACrashReturnsToTheLastOneAndTellsEveryWorker) {
  TestServer server({"--durability", "snapshot", "--snapshot-every", "50ms"});
  std::vector<Model> workers = server.CreateSync(2, {{"w", {0}}});
  const auto step = [&](const std::string& cursor) {
    PendingReply first = server.Stage(workers[0], kOne, {.cursor = cursor});
    Must(Step(workers[1], kOne));
    Must(first.get());
  };
  step("kept");
  ASSERT_TRUE(Eventually([&] { return server.Status().snapshot_step == 1; }));
  ASSERT_EQ(server.Terminate(), 0);
  server.Restart({"--durability", "snapshot", "--snapshot-every", "1h"});
  step("lost");

  server.Restart();

  EXPECT_THAT(Step(workers[0], kOne), FailsWith(RolledBack.code, "\"m\""));
  EXPECT_THAT(workers[1].Pull(), FailsWith(RolledBack.code, "\"m\""));
  const Model resumed = server.Resume();
  EXPECT_GT(resumed.generation(), workers[0].generation());
  EXPECT_EQ(resumed.global_step(), 1);
  EXPECT_EQ(resumed.cursor(), "kept");
  EXPECT_EQ(Copy(resumed.params()), (Tensors{{"w", {-1}}}));
}

TEST(Durable, WithSnapshotsEachCrashIsANewGeneration) {
  TestServer server({"--durability", "snapshot"});
  Model worker = server.Create({{"w", {0}}});
  for (int crash = 0; crash < 2; ++crash) {
    const uint64_t generation = worker.generation();
    Must(Step(worker, kOne));
    server.Restart();
    worker = server.Resume();
    EXPECT_GT(worker.generation(), generation);
    EXPECT_EQ(worker.global_step(), 0);
  }
}

TEST(Durable, WhatACrashLosesDependsOnTheSettingBeforeIt) {
  TestServer server({"--durability", "journal"});
  Model worker = server.Create({{"w", {0}}});
  Must(Step(worker, kOne));

  server.Restart({"--durability", "snapshot"});
  EXPECT_EQ(Must(Step(worker, kOne)).global_step, 2);

  server.Restart({"--durability", "journal"});
  EXPECT_THAT(Step(worker, kOne), FailsWith(RolledBack.code, "\"m\""));
  worker = server.Resume();
  Must(Step(worker, kOne));

  server.Restart();
  EXPECT_EQ(Must(Step(worker, kOne)).global_step, 3);
  EXPECT_EQ(server.Read(), (Tensors{{"w", {-3}}}));
}

}  // namespace
}  // namespace stepwell::testing
