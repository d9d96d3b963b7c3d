#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>

#include "stepwell/v1/service.pb.h"

namespace stepwell::server {

// The ids of the rows that the latest steps changed, for workers that mirror a whole table. It
// holds a few megabytes at most, and is not stored. Not thread-safe.
class TouchedRows {
 public:
  // Remembers `rows` for `step`, and keeps at most `earlier_steps` of the steps before it.
  void Add(uint64_t step, v1::Update::Touched rows, size_t earlier_steps);
  // Rows were written outside a step, so a client that holds `step` may or may not have them.
  void NoteWrite(uint64_t step) { earliest_held_ = step + 1; }

  // The rows that changed after step `held` and up to step `now`, if it has them all.
  std::optional<v1::Update::Touched> Between(uint64_t held, uint64_t now) const;

 private:
  std::deque<v1::Update::Touched> steps_;  // Consecutive.
  uint64_t last_step_ = 0;
  uint64_t earliest_held_ = 0;
};

}  // namespace stepwell::server
