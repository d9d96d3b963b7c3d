#pragma once

#include <functional>
#include <optional>
#include <string>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "server/replica/overview.h"
#include "server/telemetry/http_server.h"
#include "server/telemetry/metrics.h"

namespace stepwell::server {

// What the admin port serves: the status page, /metrics, /healthz and /readyz. It answers for the
// whole life of the process, before there are models to ask about and after. Thread-safe.
class AdminPages {
 public:
  // How to ask a running server about itself. None may block.
  struct Probes {
    std::function<Overview()> overview;
    std::function<absl::Status()> health;
    std::function<bool()> has_room = [] { return true; };  // For another client's connection.
    // False on a standby that is not in sync. It is not ready, but has a page and metrics.
    std::function<bool()> in_service = [] { return true; };
  };

  // `metrics` must outlive this.
  explicit AdminPages(const Metrics& metrics) : metrics_(metrics) {}

  void SetReady(Probes probes);
  // Once this returns, no probe is running, and none will run again.
  void SetNotReady();

  // The status page and the metrics show only the models whose names start with `model_prefix`.
  HttpResponse Get(const std::string& path, const std::string& model_prefix = "") const;
  // /metrics without the series that name a model.
  HttpResponse PublicMetrics() const;

 private:
  HttpResponse MetricsPage(const std::optional<std::string>& model_prefix) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  HttpResponse ReadinessPage() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Metrics& metrics_;

  mutable absl::Mutex mutex_;
  std::optional<Probes> probes_ ABSL_GUARDED_BY(mutex_);  // Set while the server is ready.
};

}  // namespace stepwell::server
