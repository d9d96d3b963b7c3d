#pragma once

#include <cstdint>

#include "absl/time/time.h"

namespace fashion_mnist {

// Shows training on standard error: a bar on a terminal, and otherwise a line for each epoch.
class Progress {
 public:
  Progress(uint64_t epochs, uint64_t steps_per_epoch);

  // Says that `step`, which counts from 1, has been made.
  void Report(uint64_t step, double loss);

 private:
  const uint64_t epochs_;
  const uint64_t steps_per_epoch_;
  const bool on_terminal_;
  const absl::Time started_;
  absl::Time drawn_ = absl::InfinitePast();
  // Over the current epoch.
  double loss_sum_ = 0;
  double loss_count_ = 0;
};

}  // namespace fashion_mnist
