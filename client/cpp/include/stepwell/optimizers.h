// Optimizers and clipping. Names, formulas and defaults are torch.optim's, where it has them.

#pragma once

#include <array>
#include <limits>
#include <string>
#include <utility>
#include <variant>
#include <vector>

namespace stepwell {
inline namespace client {

// A learning rate: a double that knows whether it was given, so that a group can do without one.
class Rate {
 public:
  // NOLINTNEXTLINE(google-explicit-constructor)
  constexpr Rate(double value) : value_(value) {}

  static constexpr Rate Default(double value) {
    Rate rate = value;
    rate.given_ = false;
    return rate;
  }

  // NOLINTNEXTLINE(google-explicit-constructor)
  constexpr operator double() const { return value_; }
  constexpr bool given() const { return given_; }

  constexpr Rate& operator+=(double term) { return *this = value_ + term; }
  constexpr Rate& operator-=(double term) { return *this = value_ - term; }
  constexpr Rate& operator*=(double factor) { return *this = value_ * factor; }
  constexpr Rate& operator/=(double divisor) { return *this = value_ / divisor; }

 private:
  double value_;
  bool given_ = true;
};

struct SGD {
  Rate lr = Rate::Default(1e-3);
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
  bool maximize = false;
};

struct Adam {
  Rate lr = Rate::Default(1e-3);
  std::pair<double, double> betas = {0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;
  bool amsgrad = false;
  bool maximize = false;
};

struct AdamW {
  Rate lr = Rate::Default(1e-3);
  std::pair<double, double> betas = {0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0.01;
  bool amsgrad = false;
  bool maximize = false;
  // Burn's cautious decay: an element decays only where it has the sign of its first moment.
  bool cautious = false;
};

struct Adagrad {
  Rate lr = Rate::Default(0.01);
  double lr_decay = 0;
  double weight_decay = 0;
  double initial_accumulator_value = 0;
  double eps = 1e-10;
  bool maximize = false;
};

struct RMSprop {
  Rate lr = Rate::Default(0.01);
  double alpha = 0.99;
  double eps = 1e-8;
  double weight_decay = 0;
  double momentum = 0;
  bool centered = false;
  bool maximize = false;
};

// Adagrad for tables alone, with one accumulator for each row.
struct RowwiseAdagrad {
  Rate lr = Rate::Default(0.01);
  double initial_accumulator_value = 0;
  double eps = 1e-10;
};

// FTRL-Proximal, whose L1 penalty makes values exactly zero.
struct FTRL {
  Rate lr = Rate::Default(1e-3);
  double l1 = 0;
  double l2 = 0;
  double beta = 0;
  double initial_accumulator_value = 0.1;
};

// Steps by a sign, and so wants a smaller rate than AdamW.
struct Lion {
  Rate lr = Rate::Default(1e-3);
  std::pair<double, double> betas = {0.9, 0.99};
  double weight_decay = 0;
  bool maximize = false;
};

struct Adadelta {
  Rate lr = Rate::Default(1);
  double rho = 0.9;
  double eps = 1e-6;
  double weight_decay = 0;
  bool maximize = false;
};

struct Adamax {
  Rate lr = Rate::Default(2e-3);
  std::pair<double, double> betas = {0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;
  bool maximize = false;
};

struct RAdam {
  Rate lr = Rate::Default(1e-3);
  std::pair<double, double> betas = {0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;
  bool decoupled_weight_decay = false;
  bool maximize = false;
};

// The optimizers from here on step parameters, and not tables.

struct NAdam {
  Rate lr = Rate::Default(2e-3);
  std::pair<double, double> betas = {0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;
  double momentum_decay = 4e-3;
  bool decoupled_weight_decay = false;
  bool maximize = false;
};

struct ASGD {
  Rate lr = Rate::Default(0.01);
  double lambd = 1e-4;
  double alpha = 0.75;
  double t0 = 1e6;
  double weight_decay = 0;
  bool maximize = false;
};

struct Rprop {
  Rate lr = Rate::Default(0.01);
  std::pair<double, double> etas = {0.5, 1.2};
  std::pair<double, double> step_sizes = {1e-6, 50};
  bool maximize = false;
};

// As in Burn.
struct Adan {
  Rate lr = Rate::Default(1e-3);
  std::array<double, 3> betas = {0.98, 0.92, 0.99};
  double eps = 1e-8;
  double weight_decay = 0;
  bool no_prox = false;  // Decays the weights as AdamW does.
  bool maximize = false;
};

// The optimizers from here on need a whole tensor, which a cluster then keeps on one shard.

// As in Burn.
struct LAMB {
  Rate lr = Rate::Default(1e-3);
  std::pair<double, double> betas = {0.9, 0.999};
  double eps = 1e-6;
  double weight_decay = 0;
  bool use_trust_ratio = true;
  bool maximize = false;
};

struct Adafactor {
  Rate lr = Rate::Default(0.01);
  double beta2_decay = -0.8;
  std::pair<double, double> eps = {std::numeric_limits<float>::epsilon(), 1e-3};
  double d = 1;
  double weight_decay = 0;
  bool maximize = false;
  // These give the paper's rule, which Burn follows, if the first of `eps` is 0.
  double square_eps = 0;  // Added to each squared gradient.
  bool relative_step = true;
  bool scale_parameter = true;
};

// For matrices alone.
struct Muon {
  enum class AdjustLr { kOriginal, kMatchRmsAdamW, kSpectralUnclamped };

  Rate lr = Rate::Default(1e-3);
  double weight_decay = 0.1;
  double momentum = 0.95;
  bool nesterov = true;
  std::array<double, 3> ns_coefficients = {3.4445, -4.775, 2.0315};
  double eps = 1e-7;
  int ns_steps = 5;
  AdjustLr adjust_lr_fn = AdjustLr::kOriginal;
  // The buffer is SGD's, as in Burn, and not a moving average. Only then does `dampening` count.
  bool sgd_momentum = false;
  double dampening = 0;
};

// A model, a parameter and a table each keep one kind for life. Options may change with every step.
using Optimizer =
    std::variant<SGD, Adam, AdamW, Adagrad, RMSprop, RowwiseAdagrad, FTRL, Lion, Adadelta, Adamax,
                 RAdam, NAdam, ASGD, Rprop, Adan, LAMB, Adafactor, Muon>;

// Parameters or tables with an optimizer of their own. One of the model's kind that gives no `lr`
// keeps the model's.
struct Group {
  std::vector<std::string> params;
  Optimizer optimizer;
};

// Limits the L2 norm of a round's mean gradient, over all tensors or for each alone.
struct ClipNorm {
  double max_norm = 0;
  bool per_tensor = false;
};

// Limits the magnitude of each element of a round's mean gradient.
struct ClipValue {
  double limit = 0;
};

using Clip = std::variant<ClipNorm, ClipValue>;

}  // namespace client
}  // namespace stepwell
