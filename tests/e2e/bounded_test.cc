// Memory stays under --memory-limit, disk use levels off, and every wait has a deadline.

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "tests/e2e/harness.h"
#include "tests/e2e/raw_call.h"

namespace stepwell::testing {
namespace {

namespace fs = std::filesystem;

// This limit leaves 128 MiB for tensors.
constexpr uint64_t kLimit = 256 * kMiB;
const std::vector<std::string> kTightMemory = {"--memory-limit", std::to_string(kLimit)};

void ExpectWithinTheLimit(const TestServer& server) {
  const ServerStatus status = Must(server.client().Status());
  EXPECT_LE(status.memory_reserved_bytes, status.memory_limit_bytes);
  // A sanitizer's shadow memory is resident too, and is not the server's to limit.
  if (!kSanitized) {
    EXPECT_LE(server.PeakRssBytes(), kLimit);
  }
}

Tensors ZerosOf(size_t mebibytes) { return {{"w", Floats(mebibytes * kFloatsPerMiB)}}; }

uint64_t BytesUnder(const fs::path& directory) {
  uint64_t total = 0;
  for (const fs::directory_entry& file : fs::recursive_directory_iterator(directory)) {
    std::error_code gone;
    if (const uint64_t size = file.file_size(gone); !gone) total += size;
  }
  return total;
}

// Takes all but `free` bytes of the server's disk, until the returned file is removed.
fs::path FillDisk(const TestServer& server, uint64_t free) {
  fs::path ballast = server.data_dir() / "ballast";
  std::ofstream(ballast) << std::string(fs::space(server.data_dir()).available - free, 'x');
  return ballast;
}

TEST(Bounded, AModelOverTheLimitIsRefusedWithTheRemedy) {
  const TestServer server(kTightMemory);
  const Tensors params = ZerosOf(40);

  // With Adam's two moments and a gradient it is four times its size, and with SGD only twice.
  EXPECT_THAT(server.client().Open("m", AsParams(params), {.optimizer = Adam{}}),
              FailsWith(ResourceExhausted.code, "--memory-limit"));
  Model worker = server.Create(params);

  EXPECT_THAT(server.client().Open("second", AsParams(params), {.optimizer = SGD{}}),
              FailsWith(ResourceExhausted.code, "--memory-limit"));
  EXPECT_THAT(worker.Add(AsParams({{"more", params.at("w")}})),
              FailsWith(ResourceExhausted.code, "--memory-limit"));
  Must(Step(worker, params));
  Must(server.client().Delete("m"));
  server.Create(params, {}, "second");
  ExpectWithinTheLimit(server);
}

TEST(Bounded, AStepWhoseOptionsNeedMoreStateThanFitsIsRefused) {
  const TestServer server(kTightMemory);
  const Tensors params = ZerosOf(50);
  Model worker = server.Create(params);

  EXPECT_THAT(Step(worker, params, {.groups = {{{"w"}, SGD{.momentum = 0.9}}}}),
              FailsWith(ResourceExhausted.code, "--memory-limit"));

  EXPECT_EQ(Must(Step(worker, params)).global_step, 1);
  ExpectWithinTheLimit(server);
}

TEST(Bounded, ARoundWithMorePushesThanFitInMemoryCloses) {
  const TestServer server(kTightMemory);
  const Tensors zeros = ZerosOf(32);
  std::vector<Model> workers = server.CreateSync(8, zeros);
  std::vector<Tensors> gradients;
  while (gradients.size() < workers.size())
    gradients.push_back(Filled(zeros, static_cast<float>(gradients.size())));

  StepAll(workers, gradients);
  StepAll(workers, gradients);

  EXPECT_TRUE(IsAll(server.Read(), -7));
  EXPECT_TRUE(fs::is_empty(server.data_dir() / "scratch"));
  ExpectWithinTheLimit(server);
}

TEST(Bounded, StalledReadersFailBeforeAStepDoes) {
  const TestServer server(kTightMemory);
  const Tensors minus_ones = Filled(ZerosOf(32), -1);
  Model worker = server.Create(ZerosOf(32));
  std::vector<RawCall> pulls;
  for (int step = 0; step < 8; ++step) {
    Must(pulls.emplace_back(server.address(), "Pull").Send("model: 'm'").BeginUpdate());
    Must(Step(worker, minus_ones));
  }

  int revoked = 0;
  for (RawCall& pull : pulls) {
    if (const absl::StatusOr<RawUpdate> update = pull.ReadUpdate(); update.ok()) {
      EXPECT_TRUE(IsAll(update->tensors, static_cast<float>(update->step)));
    } else {
      EXPECT_EQ(update.status().code(), Unavailable.code);
      ++revoked;
    }
  }
  EXPECT_GT(revoked, 0);
  ExpectWithinTheLimit(server);
}

TEST(Bounded, AModelThatFillsTheLimitCanBeRecoveredCheckpointedAndRestored) {
  TestServer server(kTightMemory);
  const Tensors ones = Filled(ZerosOf(60), 1);
  Model worker = server.Create(ones);
  Must(Step(worker, ones));
  ExpectWithinTheLimit(server);

  server.Restart();
  Must(server.client().Checkpoint("m", "zeros"));
  Must(Step(worker, ones));
  EXPECT_TRUE(IsAll(server.Read("m", "zeros"), 0));
  Must(server.client().Restore("m", "zeros"));

  EXPECT_TRUE(IsAll(server.Read(), 0));
  ExpectWithinTheLimit(server);
}

TEST(Bounded, AModelThatNoLongerFitsIsQuarantinedUntilThereIsRoom) {
  TestServer server;
  const Tensors ones = Filled(ZerosOf(40), 1);
  Model worker = server.Create(ones, {.optimizer = Adam{}});
  Model small = server.Create({{"w", {0}}}, {}, "small");
  Must(Step(worker, ones));

  server.Restart(kTightMemory);

  EXPECT_THAT(server.client().Read("m"), FailsWith(ResourceExhausted.code, "--memory-limit"));
  EXPECT_THAT(server.Status().problem, ::testing::HasSubstr("--memory-limit"));
  EXPECT_EQ(Must(Step(small, kOne)).global_step, 1);
  ExpectWithinTheLimit(server);

  server.Restart({});
  EXPECT_EQ(Must(Step(worker, ones)).global_step, 2);
  EXPECT_EQ(server.Status().problem, "");
}

TEST(Bounded, AbandonedPushesGiveTheirMemoryBack) {
  const TestServer server(kTightMemory);
  server.Create(ZerosOf(32));
  const auto reserved = [&] { return Must(server.client().Status()).memory_reserved_bytes; };
  const RawWorker worker(server.address());
  const Floats frame(kFloatsPerMiB);

  for (int i = 0; i < 20; ++i) {
    EXPECT_FALSE(worker.Start("Step", absl::StrCat("slices { count: ", frame.size(), " }"), frame)
                     .Finish()
                     .ok());
  }
  Must(server.client().Delete("m"));

  EXPECT_TRUE(Eventually([&] { return reserved() == 0; })) << reserved();
}

TEST(Bounded, DiskUseLevelsOffWithoutTheSnapshotTimer) {
  constexpr uint64_t kJournalCap = 512 * kMiB;
  const TestServer server({"--memory-limit", std::to_string(kLimit), "--snapshot-every", "24h"});
  const Tensors gradients = Noise(ZerosOf(8), 1);
  Model worker = server.Create(gradients);

  uint64_t peak = 0;
  for (uint64_t pushed = 0; pushed < 2 * kJournalCap; pushed += 8 * kMiB) {
    Must(Step(worker, gradients));
    peak = std::max(peak, BytesUnder(server.data_dir()));
  }

  EXPECT_LT(peak, kJournalCap + 128 * kMiB);
  ExpectWithinTheLimit(server);
}

TEST(Bounded, AFullDiskRefusesPushesWhileReadsAndDeletesWork) {
  const TestServer server(ServerProcess::Options{.disk_bytes = 192 * kMiB});
  const Tensors ones = Filled(ZerosOf(4), 1);
  Model worker = server.Create(ones);
  server.Create(ones, {}, "other");
  Must(server.client().Checkpoint("m", "ones"));
  Must(Step(worker, ones));
  const fs::path ballast = FillDisk(server, 8 * kMiB);

  EXPECT_THAT(Step(worker, ones), FailsWith(ResourceExhausted.code, "disk"));
  EXPECT_THAT(server.client().Checkpoint("m", "more"), FailsWith(ResourceExhausted.code, "disk"));
  EXPECT_THAT(server.client().Open("new", AsParams(ones), {.optimizer = SGD{}}),
              FailsWith(ResourceExhausted.code, "disk"));

  EXPECT_TRUE(IsAll(server.Read(), 0));
  EXPECT_TRUE(IsAll(server.Read("m", "ones"), 1));
  EXPECT_OK(server.client().DeleteCheckpoint("m", "ones"));
  EXPECT_OK(server.client().Delete("other"));
  fs::remove(ballast);
  EXPECT_EQ(Must(Step(worker, ones)).global_step, 2);
}

TEST(Bounded, AJournalThatFillsTheDiskLeavesRoomForTheSnapshotThatEmptiesIt) {
  const TestServer server(
      ServerProcess::Options{.flags = {"--snapshot-every", "24h"}, .disk_bytes = 128 * kMiB});
  const Tensors gradients = Noise(ZerosOf(4), 1);
  Model worker = server.Create(gradients);

  const auto step = [&] {
    const absl::Status status = Step(worker, gradients).status();
    if (status.code() != ResourceExhausted.code) Must(status);
    return status.ok();
  };
  while (worker.global_step() < 80) ASSERT_TRUE(Eventually(step)) << "at " << worker.global_step();

  EXPECT_EQ(Must(server.client().Status()).storage_error, "");
}

TEST(Bounded, AWaitEndsWithTheNameOfWhoWasAwaited) {
  const TestServer server;
  std::vector<Model> workers = server.CreateSync(2, {{"w", {0}}});
  const auto connect = [&] {
    return Client::Connect(server.address(), {.timeout = absl::Seconds(2)});
  };
  const Client hasty = Must(DespiteTimeouts(connect, Unavailable.code));
  Model worker = Must(DespiteTimeouts([&] { return hasty.Open("m", {}, {.mode = Sync{2}}); }));
  const auto create = [&] {
    return hasty.Open("lonely", AsParams({{"w", {0}}}), {.optimizer = SGD{}, .mode = Sync{2}});
  };
  const auto read = [&] { return hasty.Read("absent", {.wait = true}); };
  const auto step = [&] { return Step(worker, {{"w", {2}}}); };
  auto creating = InBackground([&] { return AwaitTimeout(create, "worker"); });
  auto reading = InBackground([&] { return AwaitTimeout(read, "\"absent\""); });

  EXPECT_THAT(AwaitTimeout(step, "worker \"1\""), FailsWith(Timeout.code, "worker \"1\""));
  EXPECT_THAT(creating.get(), FailsWith(Timeout.code, "worker"));
  EXPECT_THAT(reading.get(), FailsWith(Timeout.code, "\"absent\""));

  // The push that timed out is still in its round.
  Must(Step(workers[1], {{"w", {4}}}));
  Must(DespiteTimeouts([&] { return worker.Pull(); }));
  EXPECT_EQ(Copy(worker.params()), (Tensors{{"w", {-3}}}));
}

}  // namespace
}  // namespace stepwell::testing
