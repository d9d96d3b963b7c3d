#include "server/optim/schedule.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>

#include "base/errors.h"
#include "base/status_macros.h"
#include "server/optim/options.h"
#include "server/optim/power.h"

namespace stepwell::optim {
namespace {

constexpr int kMostSchedules = 256;
constexpr int kDeepestSchedule = 8;

Option Count(const char* name, uint64_t value) {
  return {name, static_cast<double>(value), kPositive};
}

// `seen` counts the schedules so far, in the whole tree.
// NOLINTNEXTLINE(misc-no-recursion): the depth is limited.
absl::Status ValidateTree(const v1::Schedule& schedule, int depth, int& seen) {
  if (++seen > kMostSchedules || depth > kDeepestSchedule) {
    return InvalidArgument("a sequence has at most ", kMostSchedules, " schedules, nested ",
                           kDeepestSchedule, " deep");
  }
  switch (schedule.kind_case()) {
    case v1::Schedule::kConstant:
      return CheckOptions("constant", {{"factor", schedule.constant().factor(), kNonNegative}});
    case v1::Schedule::kLinear:
      return CheckOptions("linear",
                          {Count("steps", schedule.linear().steps()),
                           {"start_factor", schedule.linear().start_factor(), kNonNegative},
                           {"end_factor", schedule.linear().end_factor(), kNonNegative}});
    case v1::Schedule::kCosine:
      return CheckOptions("cosine", {Count("steps", schedule.cosine().steps()),
                                     {"end_factor", schedule.cosine().end_factor(), kNonNegative}});
    case v1::Schedule::kExponential:
      return CheckOptions("exponential", {{"gamma", schedule.exponential().gamma(), kUpToOne}});
    case v1::Schedule::kStep:
      return CheckOptions("step", {Count("step_size", schedule.step().step_size()),
                                   {"gamma", schedule.step().gamma(), kUpToOne}});
    case v1::Schedule::kNoam:
      return CheckOptions("noam", {Count("model_size", schedule.noam().model_size()),
                                   Count("warmup_steps", schedule.noam().warmup_steps())});
    case v1::Schedule::kSequential:
      break;
    case v1::Schedule::KIND_NOT_SET:
      return InvalidArgument("the schedule has no kind that this server knows");
  }
  const auto& milestones = schedule.sequential().milestones();
  if (milestones.size() + 1 != schedule.sequential().schedules_size() ||
      (!milestones.empty() && milestones[0] == 0) ||
      std::adjacent_find(milestones.begin(), milestones.end(), std::greater_equal()) !=
          milestones.end()) {
    return InvalidArgument("a sequence needs milestones that rise from above 0, and one fewer of ",
                           "them than it has schedules");
  }
  for (const v1::Schedule& part : schedule.sequential().schedules()) {
    RETURN_IF_ERROR(ValidateTree(part, depth + 1, seen));
  }
  return absl::OkStatus();
}

// How much of `whole` has gone by, from 0 to 1.
double Fraction(uint64_t part, uint64_t whole) {
  return static_cast<double>(std::min(part, whole)) / static_cast<double>(whole);
}

// (1 + cos(pi x)) / 2 for x in [0, 1], as the square of a sine, which is accurate near its zero. By
// the Taylor series, because the last bit of std::sin depends on the C library.
double HalfCosine(double x) {
  if (x == 0) return 1;
  const double angle = std::numbers::pi / 2 * (1 - x);
  double sine = 1;
  for (int n = 24; n > 0; n -= 2) sine = 1 - angle * angle / (n * (n + 1)) * sine;
  return (angle * sine) * (angle * sine);
}

double Between(double start, double end, double fraction) {
  return start + (end - start) * fraction;
}

double NoamFactor(const v1::Schedule::Noam& noam, uint64_t steps) {
  const double s = static_cast<double>(steps) + 1;
  const auto warmup = static_cast<double>(noam.warmup_steps());
  return std::min(1 / std::sqrt(s), s / (warmup * std::sqrt(warmup))) /
         std::sqrt(static_cast<double>(noam.model_size()));
}

}  // namespace

absl::Status ValidateSchedule(const v1::Schedule& schedule) {
  int seen = 0;
  return Annotate(ValidateTree(schedule, 1, seen), "the schedule");
}

// NOLINTNEXTLINE(misc-no-recursion): the depth is limited.
double ScheduleFactor(const v1::Schedule& schedule, uint64_t steps) {
  const double ramp = steps < schedule.warmup() ? Fraction(steps + 1, schedule.warmup()) : 1;
  const uint64_t t = steps - std::min(steps, schedule.warmup());
  if (const v1::Schedule::Linear& linear = schedule.linear(); schedule.has_linear()) {
    return ramp * Between(linear.start_factor(), linear.end_factor(), Fraction(t, linear.steps()));
  }
  if (const v1::Schedule::Cosine& cosine = schedule.cosine(); schedule.has_cosine()) {
    return ramp * Between(cosine.end_factor(), 1, HalfCosine(Fraction(t, cosine.steps())));
  }
  if (const v1::Schedule::Step& step = schedule.step(); schedule.has_step()) {
    return ramp * Power(step.gamma(), t / step.step_size());
  }
  if (schedule.has_exponential()) return ramp * Power(schedule.exponential().gamma(), t);
  if (schedule.has_noam()) return ramp * NoamFactor(schedule.noam(), t);
  if (!schedule.has_sequential()) return ramp * schedule.constant().factor();

  const auto& milestones = schedule.sequential().milestones();
  const auto passed = static_cast<int>(std::upper_bound(milestones.begin(), milestones.end(), t) -
                                       milestones.begin());
  return ramp * ScheduleFactor(schedule.sequential().schedules(passed),
                               passed == 0 ? t : t - milestones[passed - 1]);
}

}  // namespace stepwell::optim
