#include "server/optim/optimizers.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/server/optim/fixtures.h"
#include "tests/support/simd_targets.h"
#include "tests/support/status_matchers.h"

namespace stepwell::optim {
namespace {

using ::testing::Each;
using testing::FailsWith;
using testing::ForEachSimdTarget;
using testing::SameBits;
using Floats = std::vector<float>;

constexpr size_t kCount = 19;  // Whole vectors and a tail, on every target.

auto IsRefused(const std::string& text) {
  return FailsWith(absl::StatusCode::kInvalidArgument, text);
}

TEST(MakeOptimizer, RefusesAConfigWithNoKind) {
  EXPECT_THAT(MakeOptimizer(Config("lr: 0.1")), IsRefused("has no kind"));
}

TEST(MakeOptimizer, NamesTheOptionItsValueAndItsRange) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"lr: -0.1 sgd {}", "optimizer.lr is -0.1, but must be at least 0 and finite as a float32"},
      {"lr: 1e39 sgd {}", "optimizer.lr is 1e+39"},
      {"lr: nan sgd {}", "optimizer.lr is nan"},
      {"adam { beta1: 1 }", "adam.beta1 is 1, but must be in [0, 1)"},
      {"adamw { beta2: 1 }", "adamw.beta2 is 1, but must be in [0, 1)"},
      {"rmsprop { alpha: 1.0000001 }", "rmsprop.alpha is 1.0000001, but must be in [0, 1]"},
      {"rprop { eta_plus: 1 }", "rprop.eta_plus is 1, but must be above 1"},
      {"adafactor { beta2_decay: 0.8 }", "adafactor.beta2_decay is 0.8, but must be at most 0"},
      {"muon { ns_steps: 2.5 }", "muon.ns_steps is 2.5, but must be a whole number"},
      {"muon { match_rms_adamw: true spectral_unclamped: true }", "choose one"},
      {"sgd { nesterov: true }", "sgd.momentum is 0, but must be above 0 with sgd.nesterov"}};
  for (const auto& [config, message] : cases) {
    EXPECT_THAT(MakeOptimizer(Config(config)), IsRefused(message));
  }
}

// By reflection, so that a new option cannot go unchecked.
TEST(MakeOptimizer, ChecksEveryNumberOfEveryOptimizer) {
  const auto* kinds = v1::Optimizer::descriptor()->FindOneofByName("kind");
  for (int k = 0; k < kinds->field_count(); ++k) {
    const std::string kind(kinds->field(k)->name());
    const auto* options = kinds->field(k)->message_type();
    EXPECT_OK(MakeOptimizer(Config(kind + " {}")));
    for (int i = 0; i < options->field_count(); ++i) {
      const auto* option = options->field(i);
      if (option->type() != google::protobuf::FieldDescriptor::TYPE_DOUBLE) continue;
      const bool signed_number = option->default_value_double() < 0 || option->name() == "ns_a" ||
                                 option->name() == "ns_c";
      for (const char* bad : {signed_number ? "-1e+39" : "-1", "1e+39", "inf", "nan"}) {
        EXPECT_THAT(MakeOptimizer(Config(absl::StrCat(kind, " {", option->name(), ": ", bad, "}"))),
                    IsRefused(absl::StrCat(kind, ".", option->name(), " is ", bad)));
      }
    }
  }
}

TEST(MakeOptimizer, AcceptsTheEndsOfRanges) {
  for (const char* config : {"lr: 0 sgd { momentum: 1 dampening: 1 }",
                             "adam { beta1: 0 beta2: 0 eps: 0 }", "rmsprop { alpha: 1 }"}) {
    EXPECT_OK(MakeOptimizer(Config(config)));
  }
}

TEST(Sgd, MomentumTurnedOnMidwayStartsUndamped) {
  Floats param = {0};
  Stepper stepper;
  ASSERT_TRUE(stepper.Step(Config("lr: 1 sgd {}"), param, Floats{1}));
  const v1::Optimizer damped = Config("lr: 1 sgd { momentum: 0.5 dampening: 0.75 }");
  ASSERT_TRUE(stepper.Step(damped, param, Floats{4}));
  EXPECT_EQ(param[0], -1 - 4);
  ASSERT_TRUE(stepper.Step(damped, param, Floats{4}));
  EXPECT_EQ(param[0], -1 - 4 - 3);
}

TEST(Adam, AmsgradTurnedOnMidwayStartsFromTheUpdatedMoment) {
  Floats param = {0};
  Stepper stepper;
  ASSERT_TRUE(stepper.Step(Config("adam { beta2: 0.5 }"), param, Floats{4}));
  for (int step = 0; step < 2; ++step) {
    ASSERT_TRUE(stepper.Step(Config("adam { beta2: 0.5 amsgrad: true }"), param, Floats{0}));
  }
  EXPECT_EQ(stepper.slot("exp_avg_sq")[0], 2);
  EXPECT_EQ(stepper.slot("max_exp_avg_sq")[0], 4);
}

TEST(RmsProp, CenteredVarianceNeverGoesNegative) {
  const v1::Optimizer config = Config("rmsprop { alpha: 0.9 centered: true }");
  std::mt19937 random(1);
  const Floats steady = RandomFloats(kCount, random);
  Floats param(kCount);
  Stepper stepper;
  bool clamped = false;
  for (int step = 0; step < 300; ++step) {
    ASSERT_TRUE(stepper.Step(config, param, steady));
    for (size_t i = 0; i < kCount; ++i) {
      const float mean = stepper.slot("grad_avg")[i];
      clamped |= stepper.slot("square_avg")[i] < mean * mean;
    }
  }
  EXPECT_TRUE(clamped) << "the run never needed the clamp";
}

TEST(Step, DecayingStateReachesZeroInsteadOfStayingDenormal) {
  ForEachSimdTarget([] {
    const v1::Optimizer config = Config("adam { beta2: 0.9 }");
    Floats param(kCount);
    Stepper stepper;
    for (int step = 0; step < 900; ++step) {
      ASSERT_TRUE(stepper.Step(config, param, Floats(kCount, step == 0 ? -0.01F : 0)));
    }
    EXPECT_TRUE(SameBits(stepper.slot("exp_avg"), Floats(kCount)));
    EXPECT_TRUE(SameBits(stepper.slot("exp_avg_sq"), Floats(kCount)));
  });
}

TEST(Step, KeepsDenormalParameters) {
  ForEachSimdTarget([] {
    Floats param(kCount, 0x3p-140F);
    ASSERT_TRUE(Stepper().Step(Config("lr: 1 sgd {}"), param, Floats(kCount, 0x1p-140F)));
    EXPECT_THAT(param, Each(0x2p-140F));
  });
}

TEST(Step, ReportsAnyParameterOrStateThatIsNotFinite) {
  // An infinite parameter; a NaN; infinite state, which leaves the parameter finite.
  const std::vector<std::pair<std::string, float>> cases = {
      {"lr: 1e30 sgd {}", 1e10F}, {"adam { eps: 0 }", 0}, {"adagrad {}", 1e21F}};
  ForEachSimdTarget([&] {
    for (const auto& [config, harmful] : cases) {
      for (size_t i = 0; i < kCount; ++i) {
        Floats param(kCount);
        Floats grad(kCount, 1);
        ASSERT_TRUE(Stepper().Step(Config(config), param, grad)) << config;
        grad[i] = harmful;
        EXPECT_FALSE(Stepper().Step(Config(config), param, grad)) << config << " at " << i;
      }
    }
  });
}

TEST(ToDevice, CopiesOnlyTheSlotsThatAreElsewhere) {
  CpuDevice here;
  CpuDevice there;
  const State state = {
      .steps = 7,
      .slots = {{"exp_avg", here.Allocate(8), /*fresh=*/true}, {"exp_avg_sq", there.Allocate(8)}}};
  std::fill_n(state.slots[0].values->as<float>().begin(), 2, 1.5F);
  ASSERT_OK_AND_ASSIGN(const auto adam, MakeOptimizer(Config("adam {}")));

  const State moved = adam->ToDevice(state, there);
  EXPECT_EQ(moved.steps, 7);
  ASSERT_EQ(moved.slots.size(), 2);
  EXPECT_EQ(moved.slots[0].name, "exp_avg");
  EXPECT_TRUE(moved.slots[0].fresh);
  EXPECT_EQ(&moved.slots[0].values->device(), &there);
  EXPECT_TRUE(SameBits(moved.slots[0].values->as<float>(), Floats{1.5F, 1.5F}));
  EXPECT_EQ(moved.slots[1].values, state.slots[1].values);
}

}  // namespace
}  // namespace stepwell::optim
