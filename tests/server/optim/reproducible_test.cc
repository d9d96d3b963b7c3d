// The exact bits of a step. Recovery replays the journal through the same arithmetic, so a change
// that fails these tests is a change of storage format.

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <map>
#include <string>

#include "server/optim/gradient_kernels.h"
#include "server/optim/power.h"
#include "tests/server/optim/fixtures.h"
#include "tests/support/simd_targets.h"

namespace stepwell::optim {
namespace {

using testing::ForEachSimdTarget;
using testing::Misaligned;
using testing::SameBits;

// One element of a parameter, stepped by plain float arithmetic in torch.optim's order.
class ScalarReference {
 public:
  explicit ScalarReference(float param) : p_(param) {}

  void Step(const v1::Optimizer& config, float g) {
    ++steps_;
    const double lr = config.lr();
    if (config.has_sgd()) Sgd(config.sgd(), lr, Descended(config.sgd(), g));
    if (config.has_adam()) Adam(config.adam(), lr, Descended(config.adam(), g));
    if (config.has_adamw()) AdamW(config.adamw(), lr, g);
    if (config.has_adagrad()) Adagrad(config.adagrad(), lr, Descended(config.adagrad(), g));
    if (config.has_rmsprop()) RmsProp(config.rmsprop(), lr, Descended(config.rmsprop(), g));
    if (config.has_lion()) Lion(config.lion(), lr, config.lion().maximize() ? -g : g);
    if (config.has_ftrl()) Ftrl(config.ftrl(), lr, g);
    for (auto& [name, value] : state_) {
      if (std::abs(value) < FLT_MIN) value = 0;
    }
  }

  float param() const { return p_; }
  const std::map<std::string, float>& state() const { return state_; }

 private:
  static float F(double value) { return static_cast<float>(value); }

  static float Lerp(float from, float to, double decay) {
    return decay > 0.5 ? from + F(1 - decay) * (to - from) : to - F(decay) * (to - from);
  }

  template <class Options>
  float Descended(const Options& o, float g) const {
    if (o.maximize()) g = -g;
    return o.weight_decay() == 0 ? g : g + F(o.weight_decay()) * p_;
  }

  void Sgd(const v1::Sgd& o, double lr, float g) {
    if (o.momentum() != 0) {
      float& b = state_["momentum_buffer"];
      b = steps_ == 1 ? g : F(o.momentum()) * b + F(1 - o.dampening()) * g;
      g = o.nesterov() ? g + F(o.momentum()) * b : b;
    }
    p_ -= F(lr) * g;
  }

  template <class Options>
  void Adam(const Options& o, double lr, float g) {
    const float m = state_["exp_avg"] = Lerp(state_["exp_avg"], g, o.beta1());
    float v = state_["exp_avg_sq"] = F(o.beta2()) * state_["exp_avg_sq"] + F(1 - o.beta2()) * g * g;
    if (o.amsgrad()) v = state_["max_exp_avg_sq"] = std::max(state_["max_exp_avg_sq"], v);
    const float correction = F(1 / std::sqrt(1 - std::pow(o.beta2(), steps_)));
    p_ -= F(lr / (1 - std::pow(o.beta1(), steps_))) * m / (correction * std::sqrt(v) + F(o.eps()));
  }

  void AdamW(const v1::AdamW& o, double lr, float g) {
    if (o.maximize()) g = -g;
    const bool agrees = (p_ >= 0) == (Lerp(state_["exp_avg"], g, o.beta1()) >= 0);
    if (agrees || !o.cautious()) p_ *= F(1 - lr * o.weight_decay());
    Adam(o, lr, g);
  }

  void Adagrad(const v1::Adagrad& o, double lr, float g) {
    if (steps_ == 1) state_["sum"] = F(o.initial_accumulator_value());
    const float sum = state_["sum"] += g * g;
    p_ -= F(lr / (1 + (steps_ - 1) * o.lr_decay())) * g / (std::sqrt(sum) + F(o.eps()));
  }

  void RmsProp(const v1::RmsProp& o, double lr, float g) {
    float v = state_["square_avg"] = F(o.alpha()) * state_["square_avg"] + F(1 - o.alpha()) * g * g;
    if (o.centered()) {
      const float mean = state_["grad_avg"] = Lerp(state_["grad_avg"], g, o.alpha());
      v = std::max(v - mean * mean, 0.0F);
    }
    const float deviation = std::sqrt(v) + F(o.eps());
    if (o.momentum() == 0) {
      p_ -= F(lr) * g / deviation;
      return;
    }
    float& b = state_["momentum_buffer"];
    b = F(o.momentum()) * b + g / deviation;
    p_ -= F(lr) * b;
  }

  void Lion(const v1::Lion& o, double lr, float g) {
    const float c = Lerp(state_["exp_avg"], g, o.beta1());
    state_["exp_avg"] = Lerp(state_["exp_avg"], g, o.beta2());
    p_ = F(1 - lr * o.weight_decay()) * p_ - (c == 0 ? 0 : std::copysign(F(lr), c));
  }

  void Ftrl(const v1::Ftrl& o, double lr, float g) {
    const float earlier = steps_ == 1 ? F(o.initial_accumulator_value()) : state_["sum"];
    const float root = std::sqrt(state_["sum"] = earlier + g * g);
    if (steps_ == 1 && !o.from_zero() && std::abs(p_) > 0x1p-50F) {
      const float divisor = std::sqrt(earlier) + F(o.beta() + lr * o.l2());
      state_["linear"] = std::copysign(std::abs(p_) * divisor + F(lr * o.l1()), -p_);
    }
    const float z = state_["linear"] =
        state_["linear"] + F(lr) * g - (root - std::sqrt(earlier)) * p_;
    const float excess = std::abs(z) - F(lr * o.l1());
    p_ = excess > 0 ? std::copysign(excess, -z) / (root + F(o.beta() + lr * o.l2())) : 0;
  }

  float p_;
  int steps_ = 0;
  std::map<std::string, float> state_;
};

// A few steps of the reference on random values. Any prefix of it is a run of its own.
struct ReferenceRun {
  ReferenceRun(const v1::Optimizer& config, size_t count, std::mt19937& random)
      : initial(WideRangingFloats(count, random)) {
    for (int step = 0; step < 3; ++step) grads.push_back(WideRangingFloats(count, random));
    for (size_t i = 0; i < count; ++i) {
      ScalarReference element(initial[i]);
      for (const auto& grad : grads) element.Step(config, grad[i]);
      param.push_back(element.param());
      for (const auto& [name, value] : element.state()) slots[name].push_back(value);
    }
  }

  std::vector<float> initial;
  std::vector<std::vector<float>> grads;
  std::vector<float> param;
  std::map<std::string, std::vector<float>> slots;
};

void ExpectSameAsReference(const v1::Optimizer& config, const ReferenceRun& run, size_t count) {
  const auto prefix = [count](const std::vector<float>& values) {
    return std::vector(values.data(), values.data() + count);
  };
  Misaligned param(prefix(run.initial), count % 5);
  Stepper stepper;
  size_t offset = count;
  for (const auto& grad : run.grads) {
    ASSERT_TRUE(stepper.Step(config, param.span(), Misaligned(prefix(grad), ++offset % 16).span()));
  }
  ASSERT_TRUE(SameBits(param.span(), prefix(run.param)));
  ASSERT_EQ(stepper.state().slots.size(), run.slots.size());
  for (const auto& [name, values] : run.slots) {
    ASSERT_TRUE(SameBits(stepper.slot(name), prefix(values))) << name;
  }
}

TEST(Reproducible, EveryTargetMatchesTheScalarReferenceAtEveryLengthAndAlignment) {
  constexpr size_t kLongest = 531;
  std::mt19937 random(1);
  for (const v1::Optimizer& config : EveryConfig()) {
    SCOPED_TRACE(config.ShortDebugString());
    const ReferenceRun run(config, kLongest, random);
    ForEachSimdTarget([&] {
      for (size_t count = 0; count <= 33; ++count) ExpectSameAsReference(config, run, count);
      ExpectSameAsReference(config, run, kLongest);
    });
  }
}

uint64_t HashOfRuns(v1::Optimizer::KindCase kind, bool from_zero = false) {
  constexpr size_t kCount = 75;
  std::mt19937 random(2);
  Hash hash;
  for (const v1::Optimizer& config : EveryConfig()) {
    if (config.kind_case() != kind || config.ftrl().from_zero() != from_zero) continue;
    std::vector<float> param = WideRangingFloats(kCount, random);
    Stepper stepper;
    for (int step = 0; step < 10; ++step) {
      if (step == 5) stepper.state().steps = 1000;
      EXPECT_TRUE(stepper.Step(config, param, WideRangingFloats(kCount, random)));
      hash.Add(param);
      for (const Slot& slot : stepper.state().slots) hash.Add(slot.values->as<float>());
    }
  }
  return hash.value();
}

TEST(Reproducible, OptimizersKeepTheirGoldenHashes) {
  ForEachSimdTarget([] {
    EXPECT_EQ(HashOfRuns(v1::Optimizer::kSgd), 0x8605f3407ccbd139U);
    EXPECT_EQ(HashOfRuns(v1::Optimizer::kAdam), 0x9b66e60c4ad18912U);
    EXPECT_EQ(HashOfRuns(v1::Optimizer::kAdamw), 0xace21318f5aa585bU);
    EXPECT_EQ(HashOfRuns(v1::Optimizer::kAdagrad), 0xae70ad96cfdb48d5U);
    EXPECT_EQ(HashOfRuns(v1::Optimizer::kRmsprop), 0xfa1c91d677bd7a98U);
    EXPECT_EQ(HashOfRuns(v1::Optimizer::kLion), 0x944127dafee5f9beU);
    EXPECT_EQ(HashOfRuns(v1::Optimizer::kFtrl, /*from_zero=*/true), 0x84ede85c60e7a510U);
    EXPECT_EQ(HashOfRuns(v1::Optimizer::kFtrl), 0x153c2ef605aa4c95U);
  });
}

// Over lengths that put an element in a whole vector on one target, and in the tail on another.
uint64_t HashOfRuns(std::initializer_list<const char*> configs) {
  std::mt19937 random(5);
  Hash hash;
  for (const char* config : configs) {
    std::vector<float> param = WideRangingFloats(75, random);
    Stepper stepper;
    for (int step = 0; step < 12; ++step) {
      EXPECT_TRUE(stepper.Step(Config(config), param, WideRangingFloats(param.size(), random)));
      hash.Add(param);
      for (const Slot& slot : stepper.state().slots) hash.Add(slot.values->as<float>());
    }
  }
  return hash.value();
}

TEST(Reproducible, OptimizersWithoutAScalarReferenceKeepTheirGoldenHashes) {
  ForEachSimdTarget([] {
    EXPECT_EQ(HashOfRuns({"adadelta {}", "adadelta { rho: 0.3 weight_decay: 0.1 maximize: true }"}),
              0xbb1669e5eb7ad373U);
    EXPECT_EQ(HashOfRuns({"adamax {}", "adamax { beta1: 0.3 weight_decay: 0.1 maximize: true }"}),
              0x51aa5fc0b8be0b28U);
    EXPECT_EQ(HashOfRuns({"radam { weight_decay: 0.1 }",
                          "radam { beta2: 0.9 weight_decay: 0.1 decoupled_weight_decay: true }"}),
              0x1381e06cb00008deU);
    EXPECT_EQ(HashOfRuns(
                  {"nadam { weight_decay: 0.1 }",
                   "nadam { momentum_decay: 0.3 weight_decay: 0.1 decoupled_weight_decay: true }"}),
              0x57576c2c9632d7b7U);
    EXPECT_EQ(HashOfRuns({"asgd {}", "asgd { t0: 3 lambd: 0.1 weight_decay: 0.1 }"}),
              0x9843cf5f29a7db4dU);
    EXPECT_EQ(HashOfRuns({"rprop {}",
                          "rprop { step_size_min: 0.0005 step_size_max: 0.002 maximize: true }"}),
              0x5242b9f84bf77294U);
    EXPECT_EQ(
        HashOfRuns({"adan { weight_decay: 0.1 }", "adan { weight_decay: 0.1 no_prox: true }"}),
        0x2ffa637cba5c852bU);
  });
}

TEST(Reproducible, RealPowerIsCloseToTheLibrarys) {
  for (const double base : {1e-30, 0.5, 0.96, 1.0, 1.0001, 1.99, 2.0, 12345.0, 1e18}) {
    for (const double exponent : {-3.0, -0.8, 0.0, 0.004, 0.75, 1.0, 9.5}) {
      EXPECT_NEAR(RealPower(base, exponent) / std::pow(base, exponent), 1, 1e-13);
    }
  }
  EXPECT_EQ(RealPower(0.96, 1e30), 0);
}

TEST(Reproducible, FtrlFromZerosHasThePapersBitsHoweverItsOptionsChange) {
  constexpr size_t kCount = 2003;
  ForEachSimdTarget([] {
    for (const double accumulator : {0.0, 0.1}) {
      std::mt19937 random(4);
      const auto draw = [&] { return static_cast<double>(random() % 3) * 0.3; };
      std::vector<float> ours(kCount);
      std::vector<float> papers(kCount);
      Stepper our_stepper;
      Stepper papers_stepper;
      for (int step = 0; step < 40; ++step) {
        v1::Optimizer config;
        config.set_lr(draw());
        v1::Ftrl& options = *config.mutable_ftrl();
        options.set_initial_accumulator_value(accumulator);
        options.set_l1(draw());
        options.set_l2(draw());
        options.set_beta(draw());
        const std::vector<float> grad = WideRangingFloats(kCount, random);
        ASSERT_TRUE(our_stepper.Step(config, ours, grad));
        options.set_from_zero(true);
        ASSERT_TRUE(papers_stepper.Step(config, papers, grad));
        ASSERT_TRUE(SameBits(ours, papers));
        ASSERT_TRUE(SameBits(our_stepper.slot("linear"), papers_stepper.slot("linear")));
      }
    }
  });
}

TEST(Reproducible, GradientKernelsKeepTheirGoldenHash) {
  ForEachSimdTarget([] {
    std::mt19937 random(3);
    Hash hash;
    for (size_t count = 1; count < 100'000; count *= 3) {
      std::vector<float> mean = RandomFloats(count, random);
      Scale(mean, 0.3F);
      AddScaled(mean, RandomFloats(count, random), 0.7F);
      hash.Add(std::bit_cast<uint64_t>(SumOfSquares(mean)));
      Clamp(mean, 0.6F);
      hash.Add(mean);
    }
    EXPECT_EQ(hash.value(), 0x4658f9adff473d1bU);
  });
}

}  // namespace
}  // namespace stepwell::optim
