// Each step matches torch.optim to float32 rounding, from the client's options to its views.

#include <algorithm>
#include <cmath>

#include "tests/e2e/harness.h"
#include "tests/e2e/raw_call.h"

namespace stepwell::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::FloatNear;
using ::testing::Pointwise;

// One element of a parameter, stepped in double precision by torch.optim's documented formulas.
struct Element {
  void Step(const auto& /*options*/, double /*g*/) { FAIL() << "torch.optim has no such formula"; }

  void Step(const SGD& o, double g) {
    g = (o.maximize ? -g : g) + o.weight_decay * p;
    buffer = t == 1 ? g : o.momentum * buffer + (1 - o.dampening) * g;
    p -= o.lr * (o.nesterov ? g + o.momentum * buffer : buffer);
  }

  void Step(const Adam& o, double g) {
    p -= o.lr * AdamDirection(o, (o.maximize ? -g : g) + o.weight_decay * p);
  }

  void Step(const AdamW& o, double g) {
    const double direction = AdamDirection(o, o.maximize ? -g : g);
    if (!o.cautious || (p >= 0) == (m >= 0)) p *= 1 - o.lr * o.weight_decay;
    p -= o.lr * direction;
  }

  void Step(const Adagrad& o, double g) {
    g = (o.maximize ? -g : g) + o.weight_decay * p;
    v = (t == 1 ? o.initial_accumulator_value : v) + g * g;
    p -= o.lr / (1 + (t - 1) * o.lr_decay) * g / (std::sqrt(v) + o.eps);
  }

  void Step(const RMSprop& o, double g) {
    g = (o.maximize ? -g : g) + o.weight_decay * p;
    v = o.alpha * v + (1 - o.alpha) * g * g;
    if (o.centered) m = o.alpha * m + (1 - o.alpha) * g;
    buffer = o.momentum * buffer + g / (std::sqrt(v - m * m) + o.eps);
    p -= o.lr * buffer;
  }

  double AdamDirection(const auto& o, double g) {
    const auto [beta1, beta2] = o.betas;
    m = beta1 * m + (1 - beta1) * g;
    v = beta2 * v + (1 - beta2) * g * g;
    buffer = o.amsgrad ? std::max(buffer, v) : v;
    return m / (1 - std::pow(beta1, t)) / (std::sqrt(buffer / (1 - std::pow(beta2, t))) + o.eps);
  }

  double p = 0;
  double m = 0;
  double v = 0;
  double buffer = 0;
  int t = 0;
};

void ExpectTheFormula(const TestServer& server, const Optimizer& optimizer) {
  const Tensors start = Noise({{"w", Floats(67)}}, 0);
  Model worker = server.Create(start, {.optimizer = optimizer});
  std::vector<Element> expected;
  for (const float value : start.at("w")) expected.push_back({.p = value});

  for (uint32_t step = 1; step <= 8; ++step) {
    const Tensors gradients = Noise(start, step);
    Must(Step(worker, gradients));
    for (size_t i = 0; i < expected.size(); ++i) {
      Element& element = expected[i];
      ++element.t;
      std::visit([&](const auto& options) { element.Step(options, gradients.at("w")[i]); },
                 optimizer);
      ASSERT_NEAR(worker.params().at("w")[i], element.p, 2e-6 * std::max(1.0, std::abs(element.p)))
          << "step " << step << ", element " << i;
    }
  }
}

TEST(Faithful, EveryOptimizerFollowsItsFormulaWithDefaultsAndWithEveryOption) {
  const TestServer server;
  const std::vector<Optimizer> optimizers = {
      SGD{},
      SGD{.lr = 0.1,
          .momentum = 0.8,
          .dampening = 0.2,
          .weight_decay = 0.1,
          .nesterov = true,
          .maximize = true},
      Adam{},
      Adam{.lr = 0.1,
           .betas = {0.7, 0.6},
           .eps = 0.01,
           .weight_decay = 0.1,
           .amsgrad = true,
           .maximize = true},
      AdamW{},
      AdamW{.lr = 0.1,
            .betas = {0.7, 0.6},
            .eps = 0.01,
            .weight_decay = 0.1,
            .amsgrad = true,
            .maximize = true,
            .cautious = true},
      Adagrad{},
      Adagrad{.lr = 0.1,
              .lr_decay = 0.3,
              .weight_decay = 0.1,
              .initial_accumulator_value = 0.5,
              .eps = 0.01,
              .maximize = true},
      RMSprop{},
      RMSprop{.lr = 0.02,
              .alpha = 0.7,
              .eps = 0.01,
              .weight_decay = 0.1,
              .momentum = 0.5,
              .centered = true,
              .maximize = true},
  };
  for (size_t i = 0; i < optimizers.size(); ++i) {
    SCOPED_TRACE(i);
    ExpectTheFormula(server, optimizers[i]);
    Must(server.client().Delete("m"));
  }
}

TEST(Faithful, GroupsHaveOptionsOfTheirOwnAndAStepMayOverrideThem) {
  const TestServer server;
  const Tensors ones = {{"bias", {1}}, {"w", {1}}};
  Model worker = server.Create(Filled(ones, 0), {.groups = {{{"bias"}, SGD{.lr = 10}}}});

  Must(Step(worker, ones));
  EXPECT_EQ(server.Read(), (Tensors{{"bias", {-10}}, {"w", {-1}}}));
  Must(Step(worker, ones, {.lr = 2, .groups = {{{"bias"}, SGD{.lr = 20}}}}));
  EXPECT_EQ(server.Read(), (Tensors{{"bias", {-30}}, {"w", {-3}}}));
  Must(Step(worker, ones));
  EXPECT_EQ(server.Read(), (Tensors{{"bias", {-40}}, {"w", {-4}}}));
}

TEST(Faithful, ClippingAppliesToTheMeanOfTheRound) {
  const TestServer server;
  // The mean is {3, -4} and {12}: norms of 5 and 12, and of 13 together.
  const std::vector<Tensors> gradients = {{{"a", {106, -8}}, {"b", {24}}},
                                          {{"a", {-100, 0}}, {"b", {0}}}};
  const std::vector<std::pair<Clip, Tensors>> cases = {
      {ClipNorm{.max_norm = 6.5}, {{"a", {-1.5, 2}}, {"b", {-6}}}},
      {ClipNorm{.max_norm = 6.5, .per_tensor = true}, {{"a", {-3, 4}}, {"b", {-6.5}}}},
      {ClipValue{.limit = 3.5}, {{"a", {-3, 3.5}}, {"b", {-3.5}}}},
  };
  for (const auto& [clip, expected] : cases) {
    std::vector<Model> workers = server.CreateSync(2, Filled(expected, 0), {.clip = clip});

    EXPECT_DOUBLE_EQ(StepAll(workers, gradients).grad_norm, 13);

    for (const auto& [name, values] : server.Read()) {
      EXPECT_THAT(values, Pointwise(FloatNear(2e-6F), expected.at(name)));
    }
    Must(server.client().Delete("m"));
  }
}

TEST(Faithful, ATensorThatNobodyPushedKeepsItsValueStateAndCount) {
  const TestServer server;
  Model worker = server.Create({{"always", {1}}, {"seldom", {1}}}, {.optimizer = AdamW{.lr = 0.1}});
  Must(Step(worker, {{"always", {3}}, {"seldom", {3}}}));
  Must(Step(worker, {{"always", {-2}}}));
  Must(worker.Skip());
  Must(Step(worker, {{"seldom", {-2}}}));

  const Tensors params = server.Read();
  EXPECT_EQ(params.at("seldom"), params.at("always"));
}

TEST(Faithful, UploadedOptimizerStateContinuesARun) {
  const TestServer server;
  const Adam adam = {.lr = 0.1};
  server.Create({{"w", {1}}}, {.optimizer = adam});
  const RawWorker worker(server.address());
  const std::string state = R"(
      tensors { name: 'w' shape: 1 role: ROLE_STATE slot: 'exp_avg' steps: 4 }
      tensors { name: 'w' shape: 1 role: ROLE_STATE slot: 'exp_avg_sq' steps: 4 }
      slices { index: 0 floats: 0.5 } slices { index: 1 floats: 0.25 })";
  const std::string misspelt =
      "tensors { name: 'w' shape: 1 role: ROLE_STATE slot: 'exp_avg_sqr' }";
  EXPECT_THAT(worker.Start("Upload", misspelt + " slices { floats: 1 }").Finish(),
              FailsWith(InvalidArgument.code, "exp_avg_sqr"));
  ASSERT_OK(worker.Start("Upload", state).Finish());

  const RawUpdate update = Must(worker.Push("slices { name: 'w' floats: 2 } push { sequence: 1 }"));

  Element expected = {.p = 1, .m = 0.5, .v = 0.25, .t = 5};
  expected.Step(adam, 2);
  EXPECT_NEAR(update.tensors.at("w").at(0), expected.p, 1e-6);
  EXPECT_THAT(worker.Start("Upload", state).Finish(), FailsWith(InvalidArgument.code, "step"));
}

TEST(Faithful, NarrowWireTypesRoundToNearestEvenAndLeaveTheMasterInFloat32) {
  const TestServer server;
  for (const auto& [wire, ulp] :
       {std::pair(Wire::kBF16, 0x1p-7F), std::pair(Wire::kF16, 0x1p-10F)}) {
    const Floats ties = {1 + ulp / 2, 1 + 3 * ulp / 2};
    Model worker =
        server.Create({{"w", {0, 0}}}, {.optimizer = SGD{.lr = 1, .maximize = true}, .wire = wire});

    Must(Step(worker, {{"w", ties}}));
    EXPECT_THAT(server.Read().at("w"), ElementsAre(1, 1 + 2 * ulp));

    Must(Step(worker, {{"w", {ulp / 2, -ulp / 2}}}));
    EXPECT_EQ(server.Read().at("w"), ties);
    EXPECT_THAT(Copy(worker.params()).at("w"), ElementsAre(1, 1 + 2 * ulp));
    Must(server.client().Delete("m"));
  }
}

}  // namespace
}  // namespace stepwell::testing
