#pragma once

#include <cstdint>

namespace stepwell::optim {

// By repeated squaring, because the last bit of std::pow depends on the C library.
constexpr double Power(double base, uint64_t exponent) {
  double result = 1;
  for (; exponent != 0; exponent /= 2, base *= base) {
    if (exponent % 2 != 0) result *= base;
  }
  return result;
}

// The same for any exponent, and a `base` above 0. It is right to about 14 digits.
double RealPower(double base, double exponent);

}  // namespace stepwell::optim
