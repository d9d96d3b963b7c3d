#include "server/telemetry/pace.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace stepwell::server {
namespace {

// A step is long if it takes more than this many seconds, and this many times the median.
constexpr double kLongSeconds = 1;
constexpr double kLongFactor = 5;
// Long steps are the pace itself when this many fall within this many steps. A restart may make
// two: the wait for the worker, and its first step.
constexpr size_t kHabitualTimes = 3;
constexpr size_t kHabitualSpan = 10;

constexpr size_t kRecentSteps = 5;
constexpr double kRecentSeconds = 5;

}  // namespace

double TotalOf(const StageSeconds& seconds) {
  return std::accumulate(seconds.begin(), seconds.end(), 0.0);
}

void Pace::Add(Step step) {
  if (steps_.size() == kMostSteps) steps_.pop_back();
  steps_.push_front(std::move(step));
}

std::vector<const Pace::Step*> Pace::Usual() const {
  if (steps_.empty()) return {};
  std::vector<double> totals;
  totals.reserve(steps_.size());
  for (const Step& step : steps_) totals.push_back(TotalOf(step.seconds));
  std::ranges::sort(totals);
  const double limit = std::max(kLongSeconds, kLongFactor * totals[(totals.size() - 1) / 2]);

  std::vector<bool> outage(steps_.size());
  std::vector<size_t> long_steps;
  for (size_t index = 0; index < steps_.size(); ++index) {
    if (TotalOf(steps_[index].seconds) <= limit) continue;
    outage[index] = true;
    long_steps.push_back(index);
    if (long_steps.size() < kHabitualTimes) continue;
    const size_t first = long_steps[long_steps.size() - kHabitualTimes];
    if (index - first >= kHabitualSpan) continue;
    for (size_t each = first; each <= index; ++each) outage[each] = false;
  }

  std::vector<const Step*> usual;
  for (size_t index = 0; index < steps_.size(); ++index) {
    if (!outage[index]) usual.push_back(&steps_[index]);
  }
  return usual;
}

StageSeconds Pace::Stages() const {
  StageSeconds sum{};
  size_t count = 0;
  for (const Step* step : Usual()) {
    if (count >= kRecentSteps && TotalOf(sum) >= kRecentSeconds) break;
    for (size_t stage = 0; stage < sum.size(); ++stage) sum[stage] += step->seconds[stage];
    ++count;
  }
  for (double& stage : sum) stage /= static_cast<double>(std::max<size_t>(count, 1));
  return sum;
}

Pace::Shares Pace::DelayShares() const {
  Shares shares;
  double total = 0;
  for (const Step* step : Usual()) {
    total += TotalOf(step->seconds);
    if (!step->last_worker.empty()) shares[step->last_worker] += step->delay;
  }
  for (auto& [worker, share] : shares) share = total > 0 ? share / total : 0;
  return shares;
}

}  // namespace stepwell::server
