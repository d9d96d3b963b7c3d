#include "server/telemetry/metrics.h"

#include <array>

#include "base/errors.h"

namespace stepwell::server {
namespace {

struct Refusal {
  absl::StatusCode code;
  const char* label;
};

constexpr std::array kRefusals = {
    Refusal{InvalidArgument.code, "invalid_argument"},
    Refusal{NonFinite.code, "non_finite"},
    Refusal{NotFound.code, "not_found"},
    Refusal{ResourceExhausted.code, "resource_exhausted"},
    Refusal{Fenced.code, "fenced"},
    Refusal{RolledBack.code, "rolled_back"},
    Refusal{StateLost.code, "state_lost"},
    Refusal{Unavailable.code, "unavailable"},
    Refusal{absl::StatusCode::kUnknown, "other"},
};

const char* RefusalLabel(absl::StatusCode code) {
  for (const Refusal& refusal : kRefusals) {
    if (refusal.code == code) return refusal.label;
  }
  return kRefusals.back().label;
}

prometheus::Histogram::BucketBoundaries StageBuckets() {
  return {0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30};
}

prometheus::Histogram::BucketBoundaries SnapshotBuckets() {
  return {0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300};
}

}  // namespace

Metrics::Metrics()
    : steps_(prometheus::BuildCounter()
                 .Name("stepwell_steps_total")
                 .Help("Steps applied.")
                 .Register(registry_)),
      gradient_norms_(prometheus::BuildGauge()
                          .Name("stepwell_gradient_norm")
                          .Help("L2 norm of the latest step's mean gradient, before clipping.")
                          .Register(registry_)),
      stage_times_(prometheus::BuildHistogram()
                       .Name("stepwell_step_stage_duration_seconds")
                       .Help("Time that a step spent in each stage.")
                       .Register(registry_)),
      refusals_(prometheus::BuildCounter()
                    .Name("stepwell_pushes_refused_total")
                    .Help("Pushes refused, by the error that the worker got.")
                    .Register(registry_)),
      snapshots_(prometheus::BuildCounter()
                     .Name("stepwell_snapshots_total")
                     .Help("Snapshots attempted, by result.")
                     .Register(registry_)),
      snapshot_time_(prometheus::BuildHistogram()
                         .Name("stepwell_snapshot_duration_seconds")
                         .Help("Time that a successful snapshot took.")
                         .Register(registry_)
                         .Add({}, SnapshotBuckets())),
      received_bytes_(prometheus::BuildCounter()
                          .Name("stepwell_received_bytes_total")
                          .Help("Tensor values received.")
                          .Register(registry_)
                          .Add({})),
      sent_bytes_(prometheus::BuildCounter()
                      .Name("stepwell_sent_bytes_total")
                      .Help("Tensor values sent.")
                      .Register(registry_)
                      .Add({})) {
  // A series that appears at 1 shows no increase, so an alert would miss the first failure.
  for (const Refusal& refusal : kRefusals) refusals_.Add({{"reason", refusal.label}});
  for (const char* result : {"ok", "failed"}) snapshots_.Add({{"result", result}});
}

const Metrics::ModelSeries& Metrics::SeriesOf(const std::string& model) {
  const auto [entry, is_new] = models_.try_emplace(model);
  if (is_new) {
    const auto stage = [&](const char* name) {
      return &stage_times_.Add({{"model", model}, {"stage", name}}, StageBuckets());
    };
    entry->second = {.steps = &steps_.Add({{"model", model}}),
                     .gradient_norm = &gradient_norms_.Add({{"model", model}}),
                     .prepare = stage("prepare"),
                     .commit = stage("commit"),
                     .apply = stage("apply")};
  }
  return entry->second;
}

void Metrics::OnStep(const std::string& model, const StepReport& report) {
  const absl::MutexLock lock(&mutex_);
  const ModelSeries& series = SeriesOf(model);
  series.steps->Increment();
  series.gradient_norm->Set(report.grad_norm);
  series.prepare->Observe(absl::ToDoubleSeconds(report.prepare));
  series.commit->Observe(absl::ToDoubleSeconds(report.commit));
  series.apply->Observe(absl::ToDoubleSeconds(report.apply));
}

void Metrics::OnModelDeleted(const std::string& model) {
  const absl::MutexLock lock(&mutex_);
  const auto entry = models_.extract(model);
  if (entry.empty()) return;
  const ModelSeries& series = entry.mapped();
  steps_.Remove(series.steps);
  gradient_norms_.Remove(series.gradient_norm);
  for (auto* stage : {series.prepare, series.commit, series.apply}) stage_times_.Remove(stage);
}

void Metrics::OnSnapshot(const absl::Status& result, absl::Duration elapsed) {
  snapshots_.Add({{"result", result.ok() ? "ok" : "failed"}}).Increment();
  if (result.ok()) snapshot_time_.Observe(absl::ToDoubleSeconds(elapsed));
}

void Metrics::OnPushRefused(absl::StatusCode reason) {
  refusals_.Add({{"reason", RefusalLabel(reason)}}).Increment();
}

void Metrics::OnReceived(uint64_t bytes) { received_bytes_.Increment(static_cast<double>(bytes)); }

void Metrics::OnSent(uint64_t bytes) { sent_bytes_.Increment(static_cast<double>(bytes)); }

}  // namespace stepwell::server
