#pragma once

#include <array>
#include <cstdint>
#include <string>

namespace stepwell::server {

// Adds up sums of the squares of floats with no rounding, so that the order makes no difference.
class ExactSum {
 public:
  // `term` is a finite sum of at most 2^16 squares of floats. At most 2^32 terms may be added.
  void Add(double term);
  // Adds the result of another's Serialize. Returns false if that is malformed.
  [[nodiscard]] bool Add(const std::string& other);
  void Add(const ExactSum& other);

  std::string Serialize() const;
  double Rounded() const;

 private:
  // Each counts in units of 2^32 times the one before, and has room for its carries.
  std::array<uint64_t, 22> digits_{};
};

}  // namespace stepwell::server
