#include "server/telemetry/activity.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "stepwell/v1/service.pb.h"

namespace stepwell::server {
namespace {

// A step is long if it takes more than this many seconds, and this many times the median.
constexpr double kLongSeconds = 1;
constexpr double kLongFactor = 5;
// Long steps count as the usual pace, and not as outages, if kHabitualTimes of them fall within
// kHabitualSpan steps. A restart may make two: the wait for the worker, and its first step.
constexpr size_t kHabitualTimes = 3;
constexpr size_t kHabitualSpan = 10;

constexpr size_t kRecentSteps = 5;
constexpr double kRecentSeconds = 5;

constexpr const char* kLoss = "loss";

// The clock may be set back, and a counter may not fall.
double ElapsedSeconds(absl::Duration duration) {
  return std::max(0.0, absl::ToDoubleSeconds(duration));
}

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

void Activity::Resume(uint64_t generation, const v1::Outcome& last) {
  if (std::exchange(generation_, generation) == generation) return;
  // If the model has jumped ahead, as when a restore is undone, the history may be of steps that
  // did not lead there.
  if (!history_.empty() && history_.back().last_step < last.step()) history_.clear();
  while (!history_.empty() && history_.back().last_step > last.step()) history_.pop_back();
  pace_ = {};
  default_rate_.reset();
  group_rates_.clear();
  gradient_norm_ = last.grad_norm();
  scalars_.clear();
  AddScalars(last);
}

void Activity::AddStep(const StepReport& report) {
  const StageSeconds seconds = {ElapsedSeconds(report.compute), ElapsedSeconds(report.wait),
                                ElapsedSeconds(report.prepare), ElapsedSeconds(report.commit),
                                ElapsedSeconds(report.apply)};
  ++steps_;
  for (size_t stage = 0; stage < seconds.size(); ++stage) stages_[stage].Add(seconds[stage]);
  step_times_.Add(TotalOf(seconds));
  const double delay = ElapsedSeconds(report.last_worker_delay);
  pace_.Add({seconds, std::string(report.last_worker), delay});
  if (!report.last_worker.empty()) AddDelay(report.last_worker, delay);
  for (const uint64_t staleness : report.staleness) staleness_.Add(static_cast<double>(staleness));
  if (report.outcome != nullptr) {
    gradient_norm_ = report.outcome->grad_norm();
    AddScalars(*report.outcome);
    AddToHistory(*report.outcome, seconds);
  }
  if (report.hyperparameters != nullptr) AddRates(*report.hyperparameters);
}

void Activity::AddRates(const v1::Hyperparameters& hyperparameters) {
  if (!hyperparameters.has_optimizer() && hyperparameters.groups().empty()) return;  // All skips.
  default_rate_.reset();
  if (hyperparameters.has_optimizer()) default_rate_ = hyperparameters.optimizer().lr();
  group_rates_.clear();
  for (const v1::Group& group : hyperparameters.groups()) {
    if (group_rates_.size() == kMostGroups) break;
    group_rates_.push_back(group.optimizer().lr());
  }
}

void Activity::AddScalars(const v1::Outcome& outcome) {
  const auto has_room = [&] { return scalars_.size() - scalars_.count(kLoss) < kMostScalars; };
  std::map<std::string, double> fresh;  // Sorted, so that which of them fit is not up to a hash.
  for (const auto& [name, value] : outcome.scalars()) {
    if (name == kLoss || scalars_.contains(name)) {
      scalars_[name] = value;
    } else if (has_room()) {
      fresh[name] = value;
    }
  }
  while (!fresh.empty() && has_room()) scalars_.insert(fresh.extract(fresh.begin()));
}

void Activity::AddDelay(std::string_view worker, double seconds) {
  auto entry = delays_.find(worker);
  if (entry == delays_.end()) {
    // Only if workers take new names from run to run.
    if (delays_.size() == kMostWorkers) {
      delays_.erase(
          std::ranges::min_element(delays_, {}, [](const auto& old) { return old.second.as_of; }));
    }
    entry = delays_.emplace(worker, Delay()).first;
  }
  entry->second = {.seconds = entry->second.seconds + seconds, .as_of = steps_};
}

std::vector<Activity::Straggler> Activity::Stragglers() const {
  std::vector<Straggler> stragglers;
  stragglers.reserve(delays_.size());
  Pace::Shares shares = pace_.DelayShares();
  for (const auto& [name, delay] : delays_)
    stragglers.push_back({name, delay.seconds, shares[name]});
  return stragglers;
}

void Activity::AddToHistory(const v1::Outcome& outcome, const StageSeconds& seconds) {
  if (history_.empty() || TotalOf(history_.back().seconds) >= kPointSeconds) {
    if (history_.size() == kMostPoints) history_.pop_front();
    history_.emplace_back();
  }
  Point& point = history_.back();
  point.last_step = outcome.step();
  ++point.steps;
  for (size_t stage = 0; stage < seconds.size(); ++stage) point.seconds[stage] += seconds[stage];
  if (const auto loss = outcome.scalars().find(kLoss); loss != outcome.scalars().end()) {
    ++point.losses;
    point.loss += loss->second;
  }
}

}  // namespace stepwell::server
