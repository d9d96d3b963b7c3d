#include "client/cpp/pacing_messages.h"

#include <algorithm>

#include "base/errors.h"
#include "base/status_macros.h"

namespace stepwell {
inline namespace client {
namespace {

absl::Status CheckLease(absl::Duration lease) {
  if (lease > absl::ZeroDuration()) return absl::OkStatus();
  return InvalidArgument("lease is ", absl::FormatDuration(lease), "; it must be positive");
}

absl::Status SetMode(const Sync& from, v1::Mode& mode) {
  mode.mutable_sync()->set_workers(from.workers);
  return absl::OkStatus();
}

absl::Status SetMode(const Elastic& from, v1::Mode& mode) {
  v1::Mode::Elastic& to = *mode.mutable_elastic();
  to.set_min_workers(from.min_workers);
  to.set_grace(absl::ToDoubleSeconds(from.grace));
  to.set_lease(absl::ToDoubleSeconds(from.lease));
  return CheckLease(from.lease);
}

absl::Status SetMode(const Async& from, v1::Mode& mode) {
  if (from.pushes_per_step == 0) return InvalidArgument("pushes_per_step must be at least 1");
  v1::Mode::Async& to = *mode.mutable_asynchronous();
  if (from.max_staleness) to.set_max_staleness(*from.max_staleness);
  if (from.max_ahead) to.set_max_ahead(*from.max_ahead);
  to.set_pushes_per_step(from.pushes_per_step);
  to.set_staleness_exponent(from.staleness_exponent);
  to.set_lease(absl::ToDoubleSeconds(from.lease));
  return CheckLease(from.lease);
}

void SetSchedule(const Schedule& from, v1::Schedule& to);

void SetCurve(const ConstantLR& from, v1::Schedule& to) {
  to.mutable_constant()->set_factor(from.factor);
}

void SetCurve(const LinearLR& from, v1::Schedule& to) {
  to.mutable_linear()->set_steps(from.steps);
  to.mutable_linear()->set_start_factor(from.start_factor);
  to.mutable_linear()->set_end_factor(from.end_factor);
}

void SetCurve(const CosineLR& from, v1::Schedule& to) {
  to.mutable_cosine()->set_steps(from.steps);
  to.mutable_cosine()->set_end_factor(from.end_factor);
}

void SetCurve(const ExponentialLR& from, v1::Schedule& to) {
  to.mutable_exponential()->set_gamma(from.gamma);
}

void SetCurve(const StepLR& from, v1::Schedule& to) {
  to.mutable_step()->set_step_size(from.step_size);
  to.mutable_step()->set_gamma(from.gamma);
}

void SetCurve(const NoamLR& from, v1::Schedule& to) {
  to.mutable_noam()->set_model_size(from.model_size);
  to.mutable_noam()->set_warmup_steps(from.warmup_steps);
}

void SetCurve(const SequentialLR& from, v1::Schedule& to) {
  v1::Schedule::Sequential& sequence = *to.mutable_sequential();
  for (const Schedule& each : from.schedules) SetSchedule(each, *sequence.add_schedules());
  sequence.mutable_milestones()->Add(from.milestones.begin(), from.milestones.end());
}

void SetSchedule(const Schedule& from, v1::Schedule& to) {
  std::visit(
      [&to](const auto& kind) {
        to.set_warmup(kind.warmup);
        SetCurve(kind, to);
      },
      from);
}

}  // namespace

absl::StatusOr<v1::Mode> ToMessage(const Mode& mode) {
  v1::Mode message;
  RETURN_IF_ERROR(std::visit([&](const auto& kind) { return SetMode(kind, message); }, mode));
  return message;
}

Mode FromMessage(const v1::Mode& mode) {
  if (mode.has_elastic()) {
    const v1::Mode::Elastic& from = mode.elastic();
    return Elastic{.min_workers = from.min_workers(),
                   .grace = absl::Seconds(from.grace()),
                   .lease = absl::Seconds(from.lease())};
  }
  if (!mode.has_asynchronous()) return Sync{std::max(mode.sync().workers(), 1U)};

  const v1::Mode::Async& from = mode.asynchronous();
  Async options = {.pushes_per_step = from.pushes_per_step(),
                   .staleness_exponent = from.staleness_exponent(),
                   .lease = absl::Seconds(from.lease())};
  if (from.has_max_staleness()) options.max_staleness = from.max_staleness();
  if (from.has_max_ahead()) options.max_ahead = from.max_ahead();
  return options;
}

v1::Schedule ToMessage(const Schedule& schedule) {
  v1::Schedule message;
  SetSchedule(schedule, message);
  return message;
}

}  // namespace client
}  // namespace stepwell
