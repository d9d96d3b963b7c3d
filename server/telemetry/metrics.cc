#include "server/telemetry/metrics.h"

#include <utility>

#include "absl/time/clock.h"
#include "base/errors.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell::server {
namespace {

constexpr const char* kOtherRefusal = "other";
constexpr std::pair<absl::StatusCode, const char*> kRefusals[] = {
    {InvalidArgument.code, "invalid_argument"},
    {NonFinite.code, "non_finite"},
    {NotFound.code, "not_found"},
    {ResourceExhausted.code, "resource_exhausted"},
    {Fenced.code, "fenced"},
    {RolledBack.code, "rolled_back"},
    {StateLost.code, "state_lost"},
    {absl::StatusCode::kPermissionDenied, "permission_denied"},
    {absl::StatusCode::kUnauthenticated, "permission_denied"},
    {absl::StatusCode::kUnknown, kOtherRefusal},
};

const char* RefusalLabel(absl::StatusCode reason) {
  for (const auto& [code, label] : kRefusals) {
    if (code == reason) return label;
  }
  return kOtherRefusal;
}

}  // namespace

Metrics::Metrics() {
  // A series that appears at 1 shows no increase, so an alert would miss the first failure.
  for (const auto& [code, label] : kRefusals) totals_.refusals[label] = 0;
}

void Metrics::OnLoaded(const std::string& model, uint64_t generation, const v1::Outcome* last) {
  const absl::MutexLock lock(&mutex_);
  models_[model].Resume(generation, last != nullptr ? *last : v1::Outcome::default_instance());
}

void Metrics::OnStep(const std::string& model, const StepReport& report) {
  const absl::MutexLock lock(&mutex_);
  models_[model].AddStep(report);
}

void Metrics::OnRoundDropped(const std::string& model) {
  const absl::MutexLock lock(&mutex_);
  models_[model].AddDroppedRound(absl::Now());
}

void Metrics::OnPushTurnedAway(const std::string& model) {
  const absl::MutexLock lock(&mutex_);
  models_[model].AddTurnedAway();
}

void Metrics::OnModelDeleted(const std::string& model) {
  const absl::MutexLock lock(&mutex_);
  models_.erase(model);
}

void Metrics::OnSnapshot(const absl::Status& result, absl::Duration elapsed) {
  const absl::MutexLock lock(&mutex_);
  if (result.ok()) {
    totals_.snapshots.Add(absl::ToDoubleSeconds(elapsed));
  } else {
    ++totals_.failed_snapshots;
  }
}

void Metrics::OnPushRefused(absl::StatusCode reason) {
  const absl::MutexLock lock(&mutex_);
  ++totals_.refusals[RefusalLabel(reason)];
}

Metrics::Totals Metrics::totals() const {
  const absl::MutexLock lock(&mutex_);
  Totals totals = totals_;
  totals.received_bytes = received_bytes_;
  totals.sent_bytes = sent_bytes_;
  return totals;
}

Activity Metrics::ActivityOf(const std::string& model) const {
  const absl::MutexLock lock(&mutex_);
  const auto found = models_.find(model);
  return found == models_.end() ? Activity() : found->second;
}

}  // namespace stepwell::server
