#include "server/partition/exact_sum.h"

#include <bit>
#include <cmath>
#include <cstring>

namespace stepwell::server {
namespace {

// The unit of the first digit, which is below the last bit of the least square, 2^-298.
constexpr int kLeastExponent = -352;
constexpr uint64_t kDigit = 0xffffffff;

}  // namespace

void ExactSum::Add(double term) {
  if (term == 0) return;
  const auto bits = std::bit_cast<uint64_t>(term);
  const uint64_t mantissa = (bits & ((uint64_t{1} << 52) - 1)) | uint64_t{1} << 52;
  const uint64_t place = (bits >> 52) - 1075 - kLeastExponent;
  const uint64_t higher = mantissa >> (32 - place % 32);
  digits_[place / 32] += mantissa << place % 32 & kDigit;
  digits_[place / 32 + 1] += higher & kDigit;
  digits_[place / 32 + 2] += higher >> 32;
}

bool ExactSum::Add(const std::string& other) {
  ExactSum parsed;
  if (other.size() != sizeof(parsed.digits_)) return false;
  std::memcpy(parsed.digits_.data(), other.data(), other.size());
  Add(parsed);
  return true;
}

void ExactSum::Add(const ExactSum& other) {
  for (size_t index = 0; index < digits_.size(); ++index) digits_[index] += other.digits_[index];
}

std::string ExactSum::Serialize() const {
  return {reinterpret_cast<const char*>(digits_.data()), sizeof(digits_)};
}

double ExactSum::Rounded() const {
  double sum = 0;
  uint64_t carried = 0;
  int exponent = kLeastExponent;
  for (const uint64_t digit : digits_) {
    carried += digit;
    sum += std::ldexp(static_cast<double>(carried & kDigit), exponent);
    carried >>= 32;
    exponent += 32;
  }
  return sum;
}

}  // namespace stepwell::server
