#pragma once

#include <cstdint>
#include <random>

namespace stepwell {

// From the system's entropy. Never 0, which the protocol and the records take for "none".
inline uint64_t RandomId() {
  std::random_device entropy;
  return std::uniform_int_distribution<uint64_t>(1)(entropy);
}

}  // namespace stepwell
