// Who a Sync round waits for, and what it makes of their pushes.

#include "tests/e2e/harness.h"
#include "tests/e2e/raw_call.h"

namespace stepwell::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Pair;

TEST(Rounds, PushesAndScalarsAreAveragedByWeight) {
  const TestServer server;
  std::vector<Model> workers = server.CreateSync(2, {{"w", {0}}});
  PendingReply light =
      server.Stage(workers[1], {{"w", {8}}}, {.weight = 1, .scalars = {{"loss", 4}, {"rare", 7}}});

  const Reply reply = Must(Step(workers[0], {{"w", {4}}}, {.weight = 3, .scalars = {{"loss", 8}}}));

  EXPECT_TRUE(reply.applied);
  EXPECT_THAT(reply.contributors, ElementsAre("0", "1"));
  EXPECT_EQ(reply.grad_norm, 5);
  EXPECT_THAT(reply.scalars, ElementsAre(Pair("loss", 7), Pair("rare", 7)));
  EXPECT_EQ(Must(light.get()).scalars, reply.scalars);
  for (const Model& worker : workers) EXPECT_EQ(Copy(worker.params()), (Tensors{{"w", {-5}}}));
}

TEST(Rounds, ATensorThatOnlySomePushedIsAveragedOverTheWholeRound) {
  const TestServer server;
  std::vector<Model> workers = server.CreateSync(2, {{"a", {0}}, {"b", {0}}, {"c", {0}}});

  StepAll(workers, {{{"a", {2}}}, {{"a", {4}}, {"b", {10}}}});

  EXPECT_EQ(Copy(workers[0].params()), (Tensors{{"a", {-3}}, {"b", {-5}}, {"c", {0}}}));
}

TEST(Rounds, ASkipHasNoWeightButCommitsItsCursor) {
  const TestServer server;
  std::vector<Model> workers = server.CreateSync(2, {{"w", {0}}});
  PendingReply pushed = server.Stage(workers[0], {{"w", {4}}});

  const Reply skipped = Must(workers[1].Skip({.cursor = "past the bad batch"}));

  Must(pushed.get());
  EXPECT_FALSE(skipped.applied);
  EXPECT_THAT(skipped.contributors, ElementsAre("0"));
  EXPECT_EQ(Copy(workers[1].params()), (Tensors{{"w", {-4}}}));
  EXPECT_EQ(server.Resume("1").cursor(), "past the bad batch");
  EXPECT_EQ(server.Resume("0").cursor(), std::nullopt);
}

TEST(Rounds, ARoundOfSkipsAdvancesTheStepAndChangesNoTensor) {
  const TestServer server;
  Model worker = server.Create(kOne, {.optimizer = SGD{.lr = 1, .weight_decay = 0.5}});

  const Reply reply = Must(worker.Skip());

  EXPECT_EQ(reply.global_step, 1);
  EXPECT_THAT(reply.contributors, IsEmpty());
  EXPECT_EQ(server.Read(), kOne);
}

TEST(Rounds, ACursorStaysUntilAnotherReplacesIt) {
  const TestServer server;
  Model worker = server.Create(kOne);
  const std::string binary("\0\xff", 2);
  Must(Step(worker, kOne, {.cursor = binary}));
  Must(Step(worker, kOne));

  worker = server.Resume();
  EXPECT_EQ(worker.cursor(), binary);

  Must(Step(worker, kOne, {.cursor = ""}));
  EXPECT_EQ(server.Resume().cursor(), "");
}

TEST(Rounds, FloatBuffersTakeTheMeanOfThoseSentAndIntegerBuffersTheMaximum) {
  const TestServer server;
  using Ints = std::vector<int64_t>;
  std::vector<Model> workers = server.CreateSync(2, kOne,
                                                 {.buffers = {{"both", {}, Floats{0}},
                                                              {"one", {}, Floats{0}},
                                                              {"none", {}, Floats{9}},
                                                              {"counts", {2}, Ints{0, 0}}}});
  const Floats four = {4};
  const Ints counts = {5, -3};
  PendingReply first =
      server.Stage(workers[0], {},
                   {.buffers = {{"both", four}, {"one", four}, {"counts", counts}}, .weight = 3});

  const Reply reply =
      Must(Step(workers[1], {}, {.buffers = {{"both", Floats{8}}, {"counts", Ints{2, -1}}}}));

  Must(first.get());
  const BufferViews& buffers = workers[1].buffers();
  EXPECT_EQ(std::get<0>(buffers.at("both"))[0], 5);
  EXPECT_EQ(std::get<0>(buffers.at("one"))[0], 4);
  EXPECT_EQ(std::get<0>(buffers.at("none"))[0], 9);
  EXPECT_EQ(std::get<1>(buffers.at("counts"))[0], 5);
  EXPECT_EQ(std::get<1>(buffers.at("counts"))[1], -1);
  EXPECT_EQ(reply.grad_norm, 0);
}

TEST(Rounds, TheLaterOfTwoPushesWhoseHyperparametersDisagreeIsRefused) {
  const TestServer server;
  std::vector<Model> workers = server.CreateSync(2, {{"w", {0}}});
  PendingReply earlier = server.Stage(workers[1], kOne, {.lr = 2});

  EXPECT_THAT(Step(workers[0], kOne, {.lr = 3}), FailsWith(InvalidArgument.code, "\"1\""));
  EXPECT_THAT(Step(workers[0], kOne), FailsWith(InvalidArgument.code, "\"1\""));
  Must(Step(workers[0], kOne, {.lr = 2}));

  Must(earlier.get());
  EXPECT_EQ(server.Read(), (Tensors{{"w", {-2}}}));
}

TEST(Rounds, AWorkerThatDisconnectsKeepsItsSeat) {
  const TestServer server;
  std::vector<Model> workers = server.CreateSync(2, {{"w", {0}}});
  StepAll(workers, {kOne, kOne});
  workers.pop_back();

  PendingReply waiting = server.Stage(workers[0], kOne);

  EXPECT_THAT(server.Status().waiting_for, HasSubstr("\"1\""));
  Model returned = server.Resume("1");
  Must(Step(returned, kOne));
  EXPECT_THAT(Must(waiting.get()).contributors, ElementsAre("0", "1"));
}

TEST(Rounds, AWorkerThatFinishesReleasesTheRoundThatWaitsForIt) {
  const TestServer server;
  std::vector<Model> workers = server.CreateSync(2, {{"w", {0}}});
  PendingReply waiting = server.Stage(workers[0], kOne);

  Must(workers[1].Close());

  EXPECT_THAT(Must(waiting.get()).contributors, ElementsAre("0"));
  EXPECT_FALSE(server.Status().finished);
  Must(workers[0].Close());
  EXPECT_TRUE(server.Status().finished);
}

TEST(Rounds, ReopeningAfterAllHaveFinishedStartsARunThatAwaitsEveryone) {
  TestServer server;
  for (Model& worker : server.CreateSync(2, {{"w", {0}}})) Must(worker.Close());
  Model first = server.Resume("0");
  server.Restart();

  PendingReply waiting = server.Stage(first, kOne);

  EXPECT_FALSE(server.Status().finished);
  Model second = server.Resume("1");
  Must(Step(second, kOne));
  EXPECT_THAT(Must(waiting.get()).contributors, ElementsAre("0", "1"));
}

TEST(Rounds, TheNumberOfWorkersChangesOnlyBetweenRuns) {
  const TestServer server;
  std::vector<Model> workers = server.CreateSync(2, {{"w", {0}}});
  EXPECT_THAT(server.client().Open("m", {}, {.mode = Sync{2}, .worker = "2"}),
              FailsWith(InvalidArgument.code, "\"2\""));
  EXPECT_THAT(server.client().Open("m", {}, {.mode = Sync{3}}),
              FailsWith(InvalidArgument.code, "3"));
  for (Model& worker : workers) Must(worker.Close());

  workers = server.CreateSync(3, {});

  EXPECT_THAT(StepAll(workers, {kOne, kOne, kOne}).contributors, ElementsAre("0", "1", "2"));
}

TEST(Rounds, CreationGoesOnWhenTheWorkerAskedForValuesDiesAndReturns) {
  const TestServer server;
  const auto open = [&](const std::string& worker, float value) {
    return Must(server.client().Open("m", AsParams({{"w", {value}}}),
                                     {.optimizer = SGD{}, .mode = Sync{2}, .worker = worker}));
  };
  std::future<Model> second = InBackground([&] { return open("1", 100); });
  {
    RawCall dying(server.address(), "Open");
    dying.Send(R"(model: 'm' worker: '0' mode { sync { workers: 2 } } tensors { name: 'w' shape: 1 }
                  hyperparameters { optimizer { sgd {} } })");
    while (Must(dying.Read()).find("send_values") == std::string::npos) {
    }
  }

  EXPECT_FALSE(open("0", 7).resumed());
  EXPECT_EQ(Copy(second.get().params()), (Tensors{{"w", {7}}}));
}

}  // namespace
}  // namespace stepwell::testing
