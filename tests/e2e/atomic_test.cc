// A step is applied to every tensor or to none, and a partial push changes nothing.

#include <atomic>
#include <cmath>
#include <random>

#include "tests/e2e/harness.h"
#include "tests/e2e/raw_call.h"

namespace stepwell::testing {
namespace {

TEST(Atomic, APushWithoutItsLastFrameChangesNothing) {
  const TestServer server;
  server.Create({{"a", {0, 0}}, {"b", {0}}});
  const RawWorker worker(server.address());

  EXPECT_THAT(worker.Start("Step", "slices { name: 'a' floats: [5, 5] }").Finish(),
              FailsWith(InvalidArgument.code, "worker \"0\""));

  const RawUpdate next = Must(worker.Push("slices { name: 'b' floats: 1 } push { sequence: 1 }"));
  EXPECT_EQ(next.step, 1);
  EXPECT_EQ(next.tensors, (Tensors{{"a", {0, 0}}, {"b", {-1}}}));
}

TEST(Atomic, AWorkerThatDiesInTheMiddleOfATensorChangesNothing) {
  const TestServer server;
  const Tensors zeros = {{"w", Floats(8 * kFloatsPerMiB)}};
  server.Create(zeros);
  {
    const Floats frame(kFloatsPerMiB, 5);
    RawCall dying = RawWorker(server.address()).Start("Step", "");
    for (size_t offset = 0; offset < 7 * frame.size(); offset += frame.size()) {
      dying.Send(absl::StrCat("slices { offset: ", offset, " count: ", frame.size(), " }"), frame);
    }
  }

  Model worker = server.Resume();
  EXPECT_EQ(Must(Step(worker, Filled(zeros, 1))).global_step, 1);
  EXPECT_TRUE(IsAll(server.Read(), -1));
}

TEST(Atomic, OneBadValueAtTheEndRefusesTheTensorsBeforeIt) {
  const TestServer server;
  const Tensors zeros = {{"a", Floats(3 * kFloatsPerMiB)}, {"z", Floats(kFloatsPerMiB + 1)}};
  Model worker = server.Create(zeros);
  Tensors poisoned = Filled(zeros, 5);
  poisoned["z"].back() = NAN;

  EXPECT_THAT(Step(worker, poisoned, {.cursor = "refused"}), FailsWith(NonFinite.code, "\"z\""));

  EXPECT_TRUE(IsAll(server.Read(), 0));
  EXPECT_EQ(server.Resume().cursor(), std::nullopt);
}

TEST(Atomic, ARoundThatIsOpenAtACrashLeavesNoTrace) {
  TestServer server;
  server.CreateSync(2, {{"w", {0}}});
  const RawCall lost =
      RawWorker(server.address())
          .Start("Step", "slices { name: 'w' floats: 100 } push { sequence: 1 cursor: 'lost' }");
  server.AwaitPush("0");

  server.Restart();

  std::vector<Model> workers;
  for (const char* name : {"0", "1"}) workers.push_back(server.Resume(name));
  EXPECT_EQ(workers[0].cursor(), std::nullopt);
  EXPECT_EQ(StepAll(workers, {{{"w", {1}}}, {{"w", {3}}}}).global_step, 1);
  EXPECT_EQ(server.Read(), (Tensors{{"w", {-2}}}));
}

TEST(Atomic, ACrashAtAnyMomentLeavesEveryTensorAtOneStep) {
  TestServer server({"--snapshot-every", "50ms"});
  const Tensors zeros = {
      {"a", Floats(2 * kFloatsPerMiB + 1)}, {"b", Floats(7)}, {"c", Floats(kFloatsPerMiB)}};
  const Tensors minus_ones = Filled(zeros, -1);
  Model worker = server.Create(zeros);
  std::atomic<bool> done = false;
  std::future<void> training = InBackground([&] {
    while (!done) Must(Step(worker, minus_ones));
  });

  std::mt19937 random(1);
  for (int crash = 0; crash < 6; ++crash) {
    const uint64_t before = server.Status().global_step;
    EXPECT_TRUE(Eventually([&] { return server.Status().global_step > before; }));
    absl::SleepFor(absl::Microseconds(random() % 80'000));  // Picks the moment, and awaits nothing.
    server.Restart();
    const Reader reader = Must(server.client().Read("m"));
    EXPECT_TRUE(IsAll(Copy(reader.params()), static_cast<float>(reader.global_step())));
  }
  done = true;
  training.get();
}

TEST(Atomic, ACreationThatIsCutShortLeavesNoModel) {
  const TestServer server;
  RawCall open(server.address(), "Open");
  open.Send(R"(model: 'm' worker: '0' hyperparameters { optimizer { sgd {} } }
               tensors { name: 'a' shape: 1 } tensors { name: 'b' shape: 1 })");
  while (Must(open.Read()).find("send_values") == std::string::npos) {
  }

  EXPECT_THAT(open.Send("slices { name: 'a' floats: 5 }").Finish(),
              FailsWith(InvalidArgument.code, "\"b\""));

  EXPECT_THAT(server.client().Read("m"), FailsWith(NotFound.code, "\"m\""));
  EXPECT_FALSE(server.Create({{"c", {1}}}).resumed());
}

TEST(Atomic, AnUploadThatIsCutShortAddsNothing) {
  const TestServer server;
  server.Create({{"w", {0}}});
  RawCall upload = RawWorker(server.address()).Start("Upload", R"(
      tensors { name: 'a' shape: 1 } tensors { name: 'b' shape: 1 } slices { name: 'a' floats: 5 })");

  EXPECT_THAT(upload.Finish(), FailsWith(InvalidArgument.code, "\"b\""));

  EXPECT_EQ(server.Read(), (Tensors{{"w", {0}}}));
}

}  // namespace
}  // namespace stepwell::testing
