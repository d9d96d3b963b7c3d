#include "server/telemetry/admin_pages.h"

#include <prometheus/text_serializer.h>

#include <sstream>
#include <utility>

#include "absl/strings/str_cat.h"
#include "server/telemetry/status_gauges.h"

namespace stepwell::server {

void AdminPages::SetReady(Probes probes) {
  const absl::MutexLock lock(&mutex_);
  probes_ = std::move(probes);
}

void AdminPages::SetNotReady() {
  const absl::MutexLock lock(&mutex_);
  probes_.reset();
}

HttpResponse AdminPages::Get(const std::string& path) const {
  const absl::MutexLock lock(&mutex_);
  if (path == "/metrics") return MetricsPage();
  if (path == "/healthz") return HealthPage();
  if (path == "/readyz") return ReadinessPage();
  return {404, "Not found. This port serves /metrics, /healthz and /readyz.\n"};
}

HttpResponse AdminPages::MetricsPage() const {
  const prometheus::TextSerializer serializer;
  std::ostringstream text;
  serializer.Serialize(text, metrics_.Collect());
  if (probes_) serializer.Serialize(text, StatusGauges(probes_->status()));
  // Prometheus 3 refuses a scrape that does not name its format.
  return {200, std::move(text).str(), "text/plain; version=0.0.4; charset=utf-8"};
}

// A server that is recovering or draining is healthy: a restart would only undo that work.
HttpResponse AdminPages::HealthPage() const {
  const absl::Status health = probes_ ? probes_->health() : absl::OkStatus();
  if (!health.ok()) return {503, absl::StrCat(health.message(), "\n")};
  return {200, "ok\n"};
}

HttpResponse AdminPages::ReadinessPage() const {
  if (!probes_) return {503, "not ready\n"};
  return {200, "ok\n"};
}

}  // namespace stepwell::server
