#include "server/telemetry/activity.h"

#include <algorithm>
#include <utility>

#include "stepwell/v1/service.pb.h"

namespace stepwell::server {
namespace {

constexpr const char* kLoss = "loss";

// The clock may be set back, and a counter may not fall.
double ElapsedSeconds(absl::Duration duration) {
  return std::max(0.0, absl::ToDoubleSeconds(duration));
}

}  // namespace

void Activity::Resume(uint64_t generation, const v1::Outcome& last) {
  if (std::exchange(generation_, generation) == generation) return;
  // A step beyond the history, as when a restore is undone, need not have come by way of it.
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
