// The optimizers against other people's numbers and formulas. burn_cases.json holds numbers from
// the unit tests of Burn (tracel-ai/burn, MIT OR Apache-2.0), and names the source of each.

#include <gmock/gmock.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <string>

#include "absl/strings/str_cat.h"
#include "tests/server/optim/fixtures.h"

namespace stepwell::optim {
namespace {

using ::testing::FloatNear;
using ::testing::Pointwise;

v1::Optimizer ConfigOf(const nlohmann::json& burn_case) {
  const std::map<std::string, std::string> renamed = {
      {"beta_1", "beta1"}, {"beta_2", "beta2"}, {"epsilon", "eps"}};
  std::string options;
  for (const auto& option : burn_case["config"].items()) {
    if (option.value().is_null()) continue;
    const std::string& name = option.key();
    absl::StrAppend(&options, renamed.contains(name) ? renamed.at(name) : name, ": ",
                    option.value().dump(), " ");
  }
  return Config(absl::StrCat("lr: ", burn_case["lr"].dump(), " ",
                             burn_case["optimizer"].get<std::string>(), " { ", options, "}"));
}

TEST(Faithful, OptimizersReproduceBurnsNumbers) {
  std::ifstream file(STEPWELL_SOURCE_DIR "/tests/server/optim/burn_cases.json");
  const nlohmann::json cases = nlohmann::json::parse(file)["cases"];
  ASSERT_EQ(cases.size(), 4);
  for (const nlohmann::json& burn_case : cases) {
    SCOPED_TRACE(burn_case["name"].get<std::string>());
    auto param = burn_case["initial"].get<std::vector<float>>();
    Stepper stepper;
    for (const nlohmann::json& grad : burn_case["gradients"]) {
      ASSERT_TRUE(stepper.Step(ConfigOf(burn_case), param, grad.get<std::vector<float>>()));
    }
    EXPECT_THAT(param, Pointwise(FloatNear(burn_case["tolerance"].get<float>()),
                                 burn_case["expected"].get<std::vector<float>>()));
  }
}

// One element under the formulas of torch.optim's documentation or of a paper, in double.
class Formulas {
 public:
  explicit Formulas(double param) : p_(param) {}

  double Step(const v1::Optimizer& config, double g) {
    ++t_;
    if (config.has_ftrl()) return Ftrl(config.ftrl(), config.lr(), g);
    double d = 0;
    if (config.has_lion()) d = Lion(config.lion(), config.lion().maximize() ? -g : g);
    if (config.has_sgd()) d = Sgd(config.sgd(), Descended(config.sgd(), g));
    if (config.has_adam()) d = Adam(config.adam(), Descended(config.adam(), g));
    if (config.has_adamw()) d = AdamW(config.adamw(), g);
    if (config.has_adagrad()) d = Adagrad(config.adagrad(), Descended(config.adagrad(), g));
    if (config.has_rmsprop()) d = RmsProp(config.rmsprop(), Descended(config.rmsprop(), g));
    return p_ -= config.lr() * d;
  }

 private:
  template <class Options>
  double Descended(const Options& o, double g) const {
    return (o.maximize() ? -g : g) + o.weight_decay() * p_;
  }

  double Sgd(const v1::Sgd& o, double g) {
    if (o.momentum() == 0) return g;
    b_ = t_ == 1 ? g : o.momentum() * b_ + (1 - o.dampening()) * g;
    return o.nesterov() ? g + o.momentum() * b_ : b_;
  }

  template <class Options>
  double Adam(const Options& o, double g) {
    m_ = o.beta1() * m_ + (1 - o.beta1()) * g;
    v_ = o.beta2() * v_ + (1 - o.beta2()) * g * g;
    v_max_ = std::max(v_max_, v_);
    const double m_hat = m_ / (1 - std::pow(o.beta1(), t_));
    const double v_hat = (o.amsgrad() ? v_max_ : v_) / (1 - std::pow(o.beta2(), t_));
    return m_hat / (std::sqrt(v_hat) + o.eps());
  }

  double AdamW(const v1::AdamW& o, double g) {
    const double d = Adam(o, o.maximize() ? -g : g);
    return o.cautious() && (p_ >= 0) != (m_ >= 0) ? d : d + o.weight_decay() * p_;
  }

  double Adagrad(const v1::Adagrad& o, double g) {
    v_ += g * g;
    const double sum = o.initial_accumulator_value() + v_;
    return g / (std::sqrt(sum) + o.eps()) / (1 + (t_ - 1) * o.lr_decay());
  }

  double RmsProp(const v1::RmsProp& o, double g) {
    v_ = o.alpha() * v_ + (1 - o.alpha()) * g * g;
    if (o.centered()) m_ = o.alpha() * m_ + (1 - o.alpha()) * g;
    return b_ = o.momentum() * b_ + g / (std::sqrt(v_ - m_ * m_) + o.eps());
  }

  double Lion(const v1::Lion& o, double g) {
    const double c = o.beta1() * m_ + (1 - o.beta1()) * g;
    m_ = o.beta2() * m_ + (1 - o.beta2()) * g;
    return (c == 0 ? 0 : std::copysign(1.0, c)) + o.weight_decay() * p_;
  }

  // Algorithm 1 of the paper, with z in `m_`, which starts at what gives the first value.
  double Ftrl(const v1::Ftrl& o, double alpha, double g) {
    const double earlier = o.initial_accumulator_value() + v_;
    if (t_ == 1 && p_ != 0 && !o.from_zero()) {
      m_ = -p_ * ((o.beta() + std::sqrt(earlier)) / alpha + o.l2()) - std::copysign(o.l1(), p_);
    }
    v_ += g * g;
    const double root = std::sqrt(earlier + g * g);
    m_ += g - (root - std::sqrt(earlier)) / alpha * p_;
    if (std::abs(m_) <= o.l1()) return p_ = 0;
    return p_ = -(m_ - std::copysign(o.l1(), m_)) / ((o.beta() + root) / alpha + o.l2());
  }

  double p_;
  int t_ = 0;
  double m_ = 0;
  double v_ = 0;
  double v_max_ = 0;
  double b_ = 0;
};

TEST(Faithful, EveryOptionFollowsTorchsFormulaToFloat32Rounding) {
  constexpr size_t kCount = 40;
  std::mt19937 random(1);
  for (const v1::Optimizer& config : EveryConfig()) {
    SCOPED_TRACE(config.ShortDebugString());
    std::vector<float> param = RandomFloats(kCount, random);
    std::vector<Formulas> exact(param.begin(), param.end());
    Stepper stepper;
    for (int step = 1; step <= 30; ++step) {
      const std::vector<float> grad = RandomFloats(kCount, random);
      ASSERT_TRUE(stepper.Step(config, param, grad));
      for (size_t i = 0; i < kCount; ++i) {
        // Parameters are of the order of 1, and each step may add a few roundings.
        ASSERT_NEAR(param[i], exact[i].Step(config, grad[i]), 4.0 * FLT_EPSILON * step)
            << "at step " << step;
      }
    }
  }
}

}  // namespace
}  // namespace stepwell::optim
