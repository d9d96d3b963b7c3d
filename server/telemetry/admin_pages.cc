#include "server/telemetry/admin_pages.h"

#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "server/telemetry/page_data.h"
#include "server/telemetry/page_files.h"
#include "server/telemetry/scrape.h"

namespace stepwell::server {
namespace {

// Nothing inline and nothing from elsewhere. With Trusted Types, a script that took a user's name
// for markup would throw.
constexpr const char* kPagePolicy =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'";

const char* PageTypeOf(std::string_view name) {
  if (name.ends_with(".html")) return "text/html; charset=utf-8";
  if (name.ends_with(".css")) return "text/css; charset=utf-8";
  if (name.ends_with(".js")) return "text/javascript; charset=utf-8";
  if (name.ends_with(".svg")) return "image/svg+xml";
  return "application/json";
}

HttpResponse PageResponse(std::string_view name, std::string body) {
  return {200,
          std::move(body),
          PageTypeOf(name),
          {{"Content-Security-Policy", kPagePolicy},
           {"X-Content-Type-Options", "nosniff"},
           {"Referrer-Policy", "no-referrer"},
           {"Cache-Control", "no-store"}}};
}

}  // namespace

void AdminPages::SetReady(Probes probes) {
  const absl::MutexLock lock(&mutex_);
  probes_ = std::move(probes);
}

void AdminPages::SetNotReady() {
  const absl::MutexLock lock(&mutex_);
  probes_.reset();
}

HttpResponse AdminPages::Get(const std::string& path, const std::string& model_prefix) const {
  const absl::MutexLock lock(&mutex_);
  if (path == "/metrics") return MetricsPage(model_prefix);
  if (path == "/readyz") return ReadinessPage();
  if (path == "/healthz") {
    // A server that is recovering or draining is healthy: a restart would only undo that work.
    const absl::Status health = probes_ ? probes_->health() : absl::OkStatus();
    if (!health.ok()) return {503, absl::StrCat(health.message(), "\n")};
    return {200, "ok\n"};
  }
  if (const auto chosen = ParseDataPath(path)) {
    if (!probes_) return ReadinessPage();
    return PageResponse("status.json",
                        PageData(metrics_, probes_->overview(), model_prefix, *chosen));
  }
  if (path.starts_with('/')) {
    const std::string name = path == "/" ? "index.html" : path.substr(1);
    if (const auto text = PageFile(name)) return PageResponse(name, std::string(*text));
  }
  return {404, "Not found. This port serves /, /metrics, /healthz and /readyz.\n"};
}

HttpResponse AdminPages::PublicMetrics() const {
  const absl::MutexLock lock(&mutex_);
  return MetricsPage(std::nullopt);
}

HttpResponse AdminPages::MetricsPage(const std::optional<std::string>& model_prefix) const {
  const bool ready = probes_ && probes_->in_service() && probes_->has_room();
  auto overview = probes_ ? std::optional(probes_->overview()) : std::nullopt;
  // Prometheus 3 refuses a scrape that does not name its format.
  return {200, Scrape(metrics_, std::move(overview), ready, model_prefix),
          "text/plain; version=0.0.4; charset=utf-8"};
}

HttpResponse AdminPages::ReadinessPage() const {
  if (!probes_) return {503, "not ready\n"};
  if (!probes_->in_service()) return {503, "waiting for the copies to be in sync\n"};
  if (!probes_->has_room()) return {503, "no descriptor is left for another connection\n"};
  return {200, "ok\n"};
}

}  // namespace stepwell::server
