#pragma once

#include <array>
#include <cstddef>
#include <deque>
#include <functional>
#include <map>
#include <string>
#include <vector>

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

}  // namespace stepwell::server
