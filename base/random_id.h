#pragma once

#include <cstdint>
#include <random>

namespace stepwell {

// From the system's entropy. Never 0, which the protocol and the records take for "none".
inline uint64_t RandomId() {
  // Making one asks the CPU what it supports, which in a virtual machine costs more than a draw.
  thread_local std::random_device entropy;
  return std::uniform_int_distribution<uint64_t>(1)(entropy);
}

}  // namespace stepwell
