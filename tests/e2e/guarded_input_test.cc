// A malformed, non-finite or overflowing call is refused whole, and the server carries on.

#include <cmath>
#include <random>

#include "tests/e2e/harness.h"
#include "tests/e2e/raw_call.h"

namespace stepwell::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

const Tensors kZeros = {{"b", {0}}, {"w", {0, 0}}};

struct BadCall {
  std::string text;
  Floats data;
  absl::StatusCode code = InvalidArgument.code;
  std::string mention;
};

TEST(Guarded, ABadPushIsRefusedByNameAndLeavesTheRoundOpen) {
  const TestServer server;
  const std::vector<int64_t> count = {0};
  server.Create(kZeros, {.buffers = {{"count", {}, count}}});
  const RawWorker worker(server.address());
  const auto values = [](const std::string& slices, const std::string& mention, Floats data = {}) {
    return BadCall{slices + " push { sequence: 1 }", std::move(data), InvalidArgument.code,
                   mention};
  };
  const auto non_finite = [](float value) {
    return BadCall{
        "slices { name: 'w' count: 2 } push { sequence: 1 }", {1, value}, NonFinite.code, "\"w\""};
  };
  const auto push = [](const std::string& fields, const std::string& mention) {
    return BadCall{"slices { name: 'b' floats: 1 } push { " + fields + " }",
                   {},
                   InvalidArgument.code,
                   mention};
  };

  for (const BadCall& bad : {
           values("slices { name: 'nope' floats: 1 }", "\"nope\""),
           values("slices { index: 4000000000 floats: 1 }", "4000000000"),
           values("slices { name: 'w' floats: 1 }", "\"w\""),
           values("slices { name: 'w' floats: [1, 1, 1] }", "\"w\""),
           values("slices { name: 'w' offset: 1 floats: 1 }", "\"w\""),
           values("slices { name: 'w' floats: [1, 1] } slices { name: 'w' floats: [1, 1] }",
                  "\"w\""),
           values("slices { name: 'w' offset: 18446744073709551615 count: 3 }", "\"w\"", {1, 1, 1}),
           values("slices { name: 'w' count: 4611686018427387906 }", "\"w\"", {1, 1}),
           values("slices { name: 'w' ints: [1, 1] }", "\"w\""),
           values("slices { name: 'w' count: 2 dtype: 99 }", "\"w\"", {1, 1}),
           values("slices { name: 'count' floats: 1 }", "\"count\""),
           values("slices { name: 'w' count: 2 }", "data", {1}),
           values("slices { name: 'w' count: 2 }", "data", {1, 1, 1}),
           non_finite(NAN),
           non_finite(-INFINITY),
           non_finite(1e21F),
           push("sequence: 0", "sequence"),
           push("sequence: 1 skip: true", "skip"),
           push("sequence: 1 weight: 0", "weight"),
           push("sequence: 1 weight: -1", "weight"),
           push("sequence: 1 weight: nan", "weight"),
           push("sequence: 1 weight: inf", "weight"),
           push("sequence: 1 cursor: '" + std::string(kMiB + 1, 'x') + "'", "cursor"),
           push("sequence: 1 encoding { wire: DTYPE_I64 }", "wire"),
           push("sequence: 1 hyperparameters { optimizer { lr: -1 sgd {} } }", "lr"),
           push("sequence: 1 hyperparameters { optimizer { sgd { momentum: nan } } }", "momentum"),
           push("sequence: 1 hyperparameters { optimizer { adam {} } }", "adam"),
           push("sequence: 1 hyperparameters { optimizer { sgd {} } clip { norm: -1 } }", "clip"),
           push("sequence: 1 hyperparameters { optimizer { sgd {} } "
                "groups { params: 'nope' optimizer { sgd {} } } }",
                "\"nope\""),
       }) {
    EXPECT_THAT(worker.Push(bad.text, bad.data),
                AllOf(FailsWith(bad.code, bad.mention), FailsWith(bad.code, "worker \"0\"")))
        << bad.text.substr(0, 200);
  }

  Model resumed = server.Resume();
  EXPECT_EQ(Must(Step(resumed, Filled(kZeros, 1))).global_step, 1);
  EXPECT_EQ(server.Read(), Filled(kZeros, -1));
}

TEST(Guarded, ABadModelIsRefusedBeforeItsValuesAreAskedFor) {
  const TestServer server;
  const std::string names = "model: 'm' worker: '0' ";
  const std::string sgd = "hyperparameters { optimizer { sgd {} } } ";
  const std::string w = "tensors { name: 'w' shape: 1 } ";

  const std::vector<BadCall> calls = {
      {.text = "worker: '0' " + sgd + w, .mention = "model"},
      {.text = "model: 'm' " + sgd + w, .mention = "worker"},
      {.text = "model: 'line\\nbreak' worker: '0' " + sgd + w, .mention = "model"},
      {.text = names + sgd + w + w, .mention = "\"w\""},
      {.text = names + sgd + w + "mode { sync { workers: 0 } }", .mention = "worker"},
      {.text = names + w, .mention = "optimizer"},
      {.text = names + w + "hyperparameters { optimizer { adam { beta1: 1 } } }",
       .mention = "beta1"},
      {.text = names + sgd + "tensors { name: 'w' dtype: DTYPE_I64 }", .mention = "\"w\""},
      {.text = names + sgd + "tensors { name: 'w' role: 99 }", .mention = "\"w\""},
      {.text = names + sgd + "tensors { name: 'w' shape: [4294967296, 4294967296] }",
       .mention = "\"w\""},
      {.text = names + sgd + w + "tensors { name: 'w' shape: 1 role: ROLE_STATE slot: 'nope' }",
       .mention = "nope"},
  };
  for (const BadCall& bad : calls) {
    EXPECT_THAT(RawCall(server.address(), "Open").Send(bad.text).Read(),
                FailsWith(bad.code, bad.mention))
        << bad.text;
  }
  EXPECT_TRUE(Must(server.client().Status()).models.empty());
}

TEST(Guarded, AnEnormousDeclarationAllocatesNothing) {
  const TestServer server;
  server.Create(kZeros);
  std::string tensors;
  for (int i = 0; i < 1000; ++i)
    absl::StrAppend(&tensors, "tensors { name: 't", i, "' shape: 1099511627776 } ");
  RawCall open(server.address(), "Open");
  open.Send("model: 'huge' worker: '0' hyperparameters { optimizer { sgd {} } } " + tensors);

  EXPECT_THAT(open.Finish(), FailsWith(ResourceExhausted.code, "--memory-limit"));
  EXPECT_THAT(RawWorker(server.address()).Start("Upload", tensors).Finish(),
              FailsWith(ResourceExhausted.code, "--memory-limit"));
}

TEST(Guarded, InitialValuesMustBeFinite) {
  const TestServer server;

  EXPECT_THAT(server.client().Open("m", AsParams({{"w", {NAN}}}), {.optimizer = SGD{}}),
              FailsWith(NonFinite.code, "\"w\""));

  EXPECT_TRUE(Must(server.client().Status()).models.empty());
}

TEST(Guarded, AWorkerWhosePushIsRefusedMaySkipWhileTheOthersWait) {
  const TestServer server;
  std::vector<Model> workers = server.CreateSync(2, {{"w", {0}}});
  PendingReply healthy = server.Stage(workers[0], {{"w", {2}}});

  EXPECT_THAT(Step(workers[1], {{"w", {NAN}}}), FailsWith(NonFinite.code, "worker \"1\""));
  Must(workers[1].Skip());

  Must(healthy.get());
  EXPECT_EQ(server.Read(), (Tensors{{"w", {-2}}}));
}

TEST(Guarded, ExtremeWeightsDoNotPoisonTheMean) {
  const TestServer server;
  std::vector<Model> workers = server.CreateSync(2, {{"w", {0}}});
  float expected = 0;
  for (const double weight : {1e30, 1e-30}) {
    PendingReply first =
        server.Stage(workers[0], {{"w", {0x1p60F}}}, {.lr = 0x1p-60, .weight = weight});
    Must(Step(workers[1], {{"w", {0x1p60F}}}, {.lr = 0x1p-60, .weight = weight}));
    Must(first.get());
    EXPECT_EQ(server.Read(), (Tensors{{"w", {--expected}}}));
  }
}

TEST(Guarded, RandomBytesAndEmptyStreamsDoNotEndTheServer) {
  const TestServer server;
  server.Create(kZeros);
  const RawWorker worker(server.address());
  std::mt19937 random(3);
  const auto junk = [&] {
    std::string bytes(random() % 24, '\0');
    for (char& byte : bytes) byte = static_cast<char>(random() >> (random() % 32));
    return bytes;
  };

  for (const char* method : {"Open", "Step", "Pull", "Upload", "Close", "CreateCheckpoint",
                             "ListCheckpoints", "DeleteCheckpoint", "Restore", "Delete"}) {
    RawCall(server.address(), method).Finish().IgnoreError();
    for (int i = 0; i < 20; ++i) {
      EXPECT_FALSE(RawCall(server.address(), method).SendBytes(junk()).Read().ok()) << method;
    }
  }
  for (int i = 0; i < 100; ++i) {
    EXPECT_FALSE(
        worker.Start("Step", "slices { name: 'w' floats: 1 }").SendBytes(junk()).Finish().ok());
  }

  EXPECT_EQ(server.Read(), kZeros);
}

TEST(Guarded, CenteredRmsPropSurvivesAConstantGradient) {
  const TestServer server({"--durability", "snapshot"});
  Model worker =
      server.Create({{"w", Floats(64)}}, {.optimizer = RMSprop{.alpha = 0.5, .centered = true}});
  // Rounding takes the variance of some of these below zero within a few dozen steps.
  const Tensors constant = Noise({{"w", Floats(64)}}, 1);

  for (int step = 0; step < 100; ++step) Must(Step(worker, constant));

  for (const float value : worker.params().at("w")) EXPECT_TRUE(std::isfinite(value));
}

TEST(Guarded, AModelThatOverflowsRaisesAnAlarmAndKeepsItsLastGoodCheckpoint) {
  TestServer server({"--checkpoint-every", "50ms", "--keep-checkpoints", "1"});
  const auto checkpointed = [&](const std::string& model, uint64_t step) {
    return Eventually([&] {
      const std::vector<CheckpointInfo> kept = Must(server.client().Checkpoints(model));
      return !kept.empty() && kept.back().global_step == step;
    });
  };
  Model worker = server.Create({{"w", {0}}});
  Model witness = server.Create({{"w", {0}}}, {}, "witness");
  Must(Step(worker, {{"w", {1}}}));
  ASSERT_TRUE(checkpointed("m", 1));

  EXPECT_TRUE(IsDiverged(Step(worker, {{"w", {1e18F}}}, {.lr = 1e30}).status()));

  EXPECT_TRUE(server.Status().diverged);
  EXPECT_THAT(server.Get("/metrics").body, HasSubstr("stepwell_model_diverged{model=\"m\"} 1"));
  server.Restart();
  EXPECT_TRUE(server.Status().diverged);
  // The timer comes round twice for the healthy model.
  for (uint64_t step = 1; step <= 2; ++step) {
    Must(Step(witness, {{"w", {1}}}));
    ASSERT_TRUE(checkpointed("witness", step));
  }
  Must(server.client().Restore("m", Must(server.client().Checkpoints("m")).front().name));
  EXPECT_EQ(server.Read(), (Tensors{{"w", {-1}}}));
  EXPECT_FALSE(server.Status().diverged);
}

}  // namespace
}  // namespace stepwell::testing
