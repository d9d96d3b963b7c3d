#include "server/job/touched_rows.h"

#include <utility>

#include "server/commit/step_fold.h"

namespace stepwell::server {

void TouchedRows::Add(uint64_t step, v1::Update::Touched rows, size_t earlier_steps) {
  if (std::exchange(last_step_, step) + 1 != step) steps_.clear();
  steps_.push_back(std::move(rows));
  size_t bytes = 0;
  for (const v1::Update::Touched& each : steps_) bytes += each.ByteSizeLong();
  while (steps_.size() > earlier_steps + 1 || bytes > kMostTouchedBytes) {
    bytes -= steps_.front().ByteSizeLong();
    steps_.pop_front();
  }
}

std::optional<v1::Update::Touched> TouchedRows::Between(uint64_t held, uint64_t now) const {
  if (now != last_step_ || held < earliest_held_ || held > now || now - held > steps_.size()) {
    return std::nullopt;
  }
  v1::Update::Touched rows;
  for (size_t step = steps_.size() - (now - held); step < steps_.size(); ++step) {
    rows.MergeFrom(steps_[step]);
  }
  return rows;
}

}  // namespace stepwell::server
