// Schedules, which the server follows. Each is a factor on every learning rate, as a function of t:
// the number of steps that the model has taken.
//
// In each, `warmup` steps come first, at (t + 1) / warmup of the first factor. Then t starts again.

#pragma once

#include <cstdint>
#include <variant>
#include <vector>

namespace stepwell {
inline namespace client {

struct ConstantLR {
  double factor = 1;
  uint64_t warmup = 0;
};

// From `start_factor` at 0 to `end_factor` at `steps`, where it stays.
struct LinearLR {
  uint64_t steps = 0;
  double start_factor = 1;
  double end_factor = 0;
  uint64_t warmup = 0;
};

// Half a cosine, from 1 at 0 to `end_factor` at `steps`, where it stays.
struct CosineLR {
  uint64_t steps = 0;
  double end_factor = 0;
  uint64_t warmup = 0;
};

// gamma^t.
struct ExponentialLR {
  double gamma = 1;
  uint64_t warmup = 0;
};

// gamma^floor(t / step_size).
struct StepLR {
  uint64_t step_size = 0;
  double gamma = 0.1;
  uint64_t warmup = 0;
};

// model_size^-0.5 * min(s^-0.5, s * warmup_steps^-1.5), where s is t + 1.
struct NoamLR {
  uint64_t model_size = 0;
  uint64_t warmup_steps = 0;
  uint64_t warmup = 0;
};

struct SequentialLR;

using Schedule =
    std::variant<ConstantLR, LinearLR, CosineLR, ExponentialLR, StepLR, NoamLR, SequentialLR>;

// The next schedule takes over at each milestone, with t counted from there. Milestones rise, and
// there is one fewer of them than of schedules.
struct SequentialLR {
  std::vector<Schedule> schedules;
  std::vector<uint64_t> milestones;
  uint64_t warmup = 0;
};

}  // namespace client
}  // namespace stepwell
