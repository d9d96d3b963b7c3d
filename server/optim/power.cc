#include "server/optim/power.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace stepwell::optim {
namespace {

constexpr int kSeriesTerms = 20;

// By the series of 2 atanh((m - 1) / (m + 1)), for the mantissa m.
double Log2(double value) {
  int exponent = 0;
  const double mantissa = 2 * std::frexp(value, &exponent);
  const double ratio = (mantissa - 1) / (mantissa + 1);
  double sum = 0;
  for (int term = kSeriesTerms; term >= 0; --term) sum = sum * ratio * ratio + 1.0 / (2 * term + 1);
  return (exponent - 1) + 2 * ratio * sum * std::numbers::log2e;
}

double Exp2(double value) {
  value = std::clamp(value, -2000.0, 2000.0);  // Beyond the range of a double, and within an int's.
  const double whole = std::round(value);
  const double rest = (value - whole) * std::numbers::ln2;
  double sum = 1;
  for (int term = kSeriesTerms; term > 0; --term) sum = 1 + sum * rest / term;
  return std::ldexp(sum, static_cast<int>(whole));
}

}  // namespace

double RealPower(double base, double exponent) { return Exp2(exponent * Log2(base)); }

}  // namespace stepwell::optim
