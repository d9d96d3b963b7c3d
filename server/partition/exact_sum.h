#pragma once

#include <array>
#include <cstdint>
#include <string>

namespace stepwell::server {

// Adds up sums of the squares of floats with no rounding, so that the order makes no difference.
class ExactSum {
 public:
  // Up to 2^32 times, with a finite sum of at most 2^16 such squares.
  void Add(double term);
  // What another has serialized. Returns false if that is malformed.
  [[nodiscard]] bool Add(const std::string& other);
  void Add(const ExactSum& other);

  std::string Serialize() const;
  double Rounded() const;

 private:
  // Each counts in units of 2^32 times the one before, and has room for its carries.
  std::array<uint64_t, 22> digits_{};
};

}  // namespace stepwell::server
