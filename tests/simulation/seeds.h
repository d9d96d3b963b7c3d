#pragma once

#include <gtest/gtest.h>
#include <spdlog/spdlog.h>

#include <cstdint>
#include <cstdlib>
#include <string>

#include "absl/functional/function_ref.h"
#include "tests/simulation/fate.h"

namespace stepwell::simulation {

// Plays `count` schedules from seed `first` on, and fails the test for the first few that break a
// guarantee. If STEPWELL_SIMULATION_SEED is set, only that one is played, with its faults and the
// servers' logs on the standard output. Returns whether all were played.
inline bool PlaySeeds(uint64_t first, uint64_t count, absl::FunctionRef<void(uint64_t)> play) {
  constexpr int kMostFailures = 5;
  const char* const only = std::getenv("STEPWELL_SIMULATION_SEED");
  spdlog::set_level(only == nullptr ? spdlog::level::off : spdlog::level::debug);
  int failures = 0;
  for (uint64_t seed = first; seed < first + count; ++seed) {
    if (only != nullptr && std::to_string(seed) != only) continue;
    try {
      play(seed);
    } catch (const Violation& violation) {
      ADD_FAILURE() << "seed " << seed << ": " << violation.what();
      if (++failures == kMostFailures) return false;
    }
  }
  return only == nullptr;
}

}  // namespace stepwell::simulation
