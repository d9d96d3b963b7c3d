// Opening, growing, reading and deleting models.

#include "tests/e2e/harness.h"

namespace stepwell::testing {
namespace {

TEST(Models, ResumingIgnoresTheValuesGiven) {
  const TestServer server;
  Model first = server.Create({{"w", {0}}});
  Must(Step(first, kOne));

  const Model second = server.Create({{"w", {100}}});

  EXPECT_TRUE(second.resumed());
  EXPECT_EQ(second.generation(), first.generation());
  EXPECT_EQ(Copy(second.params()), (Tensors{{"w", {-1}}}));
}

TEST(Models, ResumingAnotherRunShapeOrOptimizerIsRefusedAndFencesNobody) {
  const TestServer server;
  Model worker = server.Create(kOne, {.run_id = "monday"});
  const Client& client = server.client();

  EXPECT_THAT(client.Open("m", {}, {.run_id = "tuesday"}),
              FailsWith(AlreadyExists.code, "\"monday\""));
  EXPECT_THAT(client.Open("m", AsParams({{"w", {1, 2}}}), {.run_id = "monday"}),
              FailsWith(InvalidArgument.code, "\"w\""));
  EXPECT_THAT(client.Open("m", AsParams({{"v", {1}}}), {.run_id = "monday"}),
              FailsWith(InvalidArgument.code, "\"v\""));
  EXPECT_THAT(client.Open("m", {}, {.optimizer = Adam{}, .run_id = "monday"}),
              FailsWith(InvalidArgument.code, "sgd"));
  EXPECT_THAT(client.Open("absent"), FailsWith(NotFound.code, "\"absent\""));

  EXPECT_OK(Step(worker, kOne));
}

TEST(Models, ScalarsEmptyTensorsAndThousandsOfSmallOnesAreStepped) {
  TestServer server;
  Tensors zeros = {{"empty", {}}, {"scalar", {0}}};
  for (size_t i = 0; i < 3000; ++i) zeros[absl::StrCat("layer.", i)].resize(1 + i % 5);
  std::vector<Tensor> params = AsParams(zeros);
  params.front().shape = {3, 0};
  params.back().shape = {};
  Model worker = Must(server.client().Open("m", params, {.optimizer = SGD{.lr = 1}}));

  Must(Step(worker, Filled(zeros, 1)));
  server.Restart();

  const Reader reader = Must(server.client().Read("m"));
  EXPECT_EQ(Copy(reader.params()), Filled(zeros, -1));
  EXPECT_EQ(reader.shapes().at("empty"), (Shape{3, 0}));
  EXPECT_EQ(reader.shapes().at("scalar"), Shape{});
}

TEST(Models, EveryWorkerMayAddATensorAndTheFirstCounts) {
  const TestServer server;
  std::vector<Model> workers = server.CreateSync(2, kOne);

  Must(workers[1].Add(AsParams({{"head", {10}}})));
  Must(workers[0].Add(AsParams({{"head", {99}}})));
  EXPECT_THAT(workers[0].Add(AsParams({{"head", {1, 2}}})),
              FailsWith(InvalidArgument.code, "\"head\""));
  StepAll(workers, {{{"head", {1}}}, {{"head", {3}}}});

  EXPECT_EQ(Copy(workers[0].params()), (Tensors{{"head", {8}}, {"w", {1}}}));
}

TEST(Models, ATensorMayBeAddedWhileARoundIsOpen) {
  const TestServer server;
  std::vector<Model> workers = server.CreateSync(2, {{"w", {0}}});
  PendingReply unaware = server.Stage(workers[0], kOne);

  Must(workers[1].Add(AsParams({{"head", {10}}})));
  Must(Step(workers[1], {{"head", {4}}, {"w", {1}}}));

  Must(unaware.get());
  EXPECT_EQ(Copy(workers[0].params()), (Tensors{{"head", {8}}, {"w", {-1}}}));
}

TEST(Models, ManyTrainAtOnceAndRecoverApart) {
  TestServer server({"--snapshot-every", "20ms"});
  // Each name begins with the one before, and holds what a path or a key might give meaning to.
  const std::vector<std::string> names = {"a",        "a/",         "a/b",
                                          "a/b/../c", "a/b/../c é", "a/b/../c é:1"};
  std::vector<std::future<void>> jobs;
  jobs.reserve(names.size());
  for (const std::string& name : names) {
    jobs.push_back(InBackground([&] {
      Model worker = server.Create({{"w", {0}}}, {}, name);
      while (worker.global_step() < name.size()) Must(Step(worker, kOne));
    }));
  }
  for (std::future<void>& job : jobs) job.get();
  Must(server.client().Delete(names[0]));

  server.Restart();

  EXPECT_EQ(Must(server.client().Status()).models.size(), names.size() - 1);
  for (const std::string& name : std::span(names).subspan(1)) {
    EXPECT_EQ(server.Read(name), Filled(kOne, -static_cast<float>(name.size()))) << name;
  }
}

TEST(Models, AReaderFollowsAJobFromBeforeItsCreationToItsEnd) {
  const TestServer server;
  EXPECT_THAT(server.client().Read("m"), FailsWith(NotFound.code, "\"m\""));
  std::future<Tensors> last_seen = InBackground([&] {
    Reader reader = Must(server.client().Read("m", {.wait = true}));
    while (!reader.finished()) Must(reader.Pull({.after = reader.global_step()}));
    return Copy(reader.params());
  });

  Model worker = server.Create({{"w", {0}}});
  while (worker.global_step() < 5) Must(Step(worker, kOne));
  Must(worker.Close());

  EXPECT_EQ(last_seen.get(), (Tensors{{"w", {-5}}}));
}

TEST(Models, DeletingEndsEveryWaitOnTheModel) {
  const TestServer server;
  std::vector<Model> workers = server.CreateSync(2, kOne);
  Reader reader = Must(server.client().Read("m"));
  auto pulling = InBackground([&] { return reader.Pull({.after = 0}); });
  PendingReply pushing = server.Stage(workers[0], kOne);

  Must(server.client().Delete("m"));

  EXPECT_THAT(pushing.get(), FailsWith(NotFound.code, "\"m\""));
  EXPECT_THAT(pulling.get(), FailsWith(NotFound.code, "\"m\""));
  EXPECT_THAT(server.client().Delete("m"), FailsWith(NotFound.code, "\"m\""));
}

}  // namespace
}  // namespace stepwell::testing
