// Optimizers and clipping. Names, formulas and defaults are torch.optim's, where it has them.

#pragma once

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

// A model keeps one kind for life. Its options may change with every step.
using Optimizer = std::variant<SGD, Adam, AdamW, Adagrad, RMSprop, RowwiseAdagrad, FTRL, Lion>;

// Parameters with options of their own, for the same kind of optimizer as the model's. A group of
// tables alone may have any kind. One of the model's kind that gives no `lr` keeps the model's.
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
