#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/time/time.h"
#include "server/replica/observer.h"

namespace stepwell::server {

inline constexpr std::array kStageNames = {"compute", "wait", "prepare", "commit", "apply"};
using StageSeconds = std::array<double, kStageNames.size()>;

double TotalOf(const StageSeconds& seconds);

// How a model's latest steps have usually gone. An outage, such as a worker's restart, says nothing
// about that, so a step that is far longer than most is left out unless such steps keep coming.
// Not thread-safe.
class Pace {
 public:
  static constexpr size_t kMostSteps = 50;

  struct Step {
    StageSeconds seconds{};
    // The worker whose push closed the round, if one did, and how long it alone was awaited.
    std::string last_worker;
    double delay = 0;
  };
  using Shares = std::map<std::string, double, std::less<>>;

  void Add(Step step);

  // The mean time of each stage, over the last five seconds or five steps. Zero with no steps.
  StageSeconds Stages() const;
  // By worker, the share of the time that went on waiting for it alone.
  Shares DelayShares() const;

 private:
  // All but the outages, newest first.
  std::vector<const Step*> Usual() const;

  std::deque<Step> steps_;  // Newest first.
};

// How many values fell up to each of `kEdges`, which rise.
template <const auto& kEdges>
struct Distribution {
  static constexpr auto kBounds = kEdges;

  void Add(double value) {
    ++counts[std::ranges::lower_bound(kBounds, value) - kBounds.begin()];
    sum += value;
  }

  std::array<uint64_t, kBounds.size() + 1> counts{};  // Not cumulative. The last has no bound.
  double sum = 0;
};

inline constexpr std::array kSecondsEdges = {0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03,  0.1,
                                             0.3,    1.0,    3.0,   10.0,  30.0, 100.0, 300.0};
inline constexpr std::array kStepsEdges = {0.0,  1.0,  2.0,  4.0,   8.0,
                                           16.0, 32.0, 64.0, 256.0, 1024.0};
using Timings = Distribution<kSecondsEdges>;
using StepCounts = Distribution<kStepsEdges>;

// What one model's steps have been like since the server started, in bounded memory.
// Not thread-safe.
class Activity {
 public:
  static constexpr size_t kMostScalars = 8;  // Besides the loss.
  static constexpr size_t kMostGroups = 8;
  static constexpr size_t kMostWorkers = 1024;
  static constexpr size_t kMostPoints = 300;
  static constexpr double kPointSeconds = 1;

  // Sums over consecutive steps, which take kPointSeconds between them unless it is the last point.
  struct Point {
    uint64_t last_step = 0;
    uint32_t steps = 0;
    uint32_t losses = 0;  // How many of them reported one.
    double loss = 0;
    StageSeconds seconds{};
  };

  // A worker that rounds have waited for after all the others had pushed.
  struct Straggler {
    std::string name;
    double seconds = 0;
    double recent_share = 0;  // As in Pace::DelayShares.
  };

  // Takes the model up at `last`, the outcome of the step that it is at. If `generation` is a new
  // one, this forgets whatever later steps reported. Counts and timings go on.
  void Resume(uint64_t generation, const v1::Outcome& last);
  void AddStep(const StepReport& report);
  void AddDroppedRound(absl::Time now) {
    ++dropped_rounds_;
    dropped_at_ = now;
  }
  void AddTurnedAway() { ++turned_away_; }

  uint64_t steps() const { return steps_; }
  uint64_t dropped_rounds() const { return dropped_rounds_; }
  absl::Time dropped_at() const { return dropped_at_; }  // The latest of those.
  uint64_t turned_away() const { return turned_away_; }
  const StepCounts& staleness() const { return staleness_; }
  const std::array<Timings, kStageNames.size()>& stages() const { return stages_; }
  const Timings& step_times() const { return step_times_; }
  const std::deque<Point>& history() const { return history_; }
  const Pace& pace() const { return pace_; }
  // By name.
  std::vector<Straggler> Stragglers() const;

  // These are as last reported.
  double gradient_norm() const { return gradient_norm_; }
  // The learning rate of the parameters in no group, if there are any, and of the first groups.
  std::optional<double> default_rate() const { return default_rate_; }
  const std::vector<double>& group_rates() const { return group_rates_; }
  // The loss, and the first others that were seen.
  const std::map<std::string, double>& scalars() const { return scalars_; }

 private:
  struct Delay {
    double seconds = 0;
    uint64_t as_of = 0;  // `steps_`, when it last grew.
  };

  void AddScalars(const v1::Outcome& outcome);
  void AddRates(const v1::Hyperparameters& hyperparameters);
  void AddDelay(std::string_view worker, double seconds);
  void AddToHistory(const v1::Outcome& outcome, const StageSeconds& seconds);

  uint64_t generation_ = 0;
  uint64_t steps_ = 0;
  uint64_t dropped_rounds_ = 0;
  absl::Time dropped_at_ = absl::InfinitePast();
  uint64_t turned_away_ = 0;
  StepCounts staleness_;
  std::array<Timings, kStageNames.size()> stages_;
  Timings step_times_;
  Pace pace_;
  std::map<std::string, Delay, std::less<>> delays_;
  std::deque<Point> history_;
  double gradient_norm_ = 0;
  std::optional<double> default_rate_;
  std::vector<double> group_rates_;
  std::map<std::string, double> scalars_;
};

}  // namespace stepwell::server
