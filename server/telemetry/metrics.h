#pragma once

#include <prometheus/counter.h>
#include <prometheus/family.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/metric_family.h>
#include <prometheus/registry.h>

#include <cstdint>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "server/model/observer.h"

namespace stepwell::server {

// Counts and times what the server does, as Prometheus series. Thread-safe.
class Metrics final : public Observer {
 public:
  Metrics();

  void OnStep(const std::string& model, const StepReport& report) override;
  void OnSnapshot(const absl::Status& result, absl::Duration elapsed) override;
  void OnModelDeleted(const std::string& model) override;
  void OnPushRefused(absl::StatusCode reason) override;
  void OnReceived(uint64_t bytes) override;
  void OnSent(uint64_t bytes) override;

  std::vector<prometheus::MetricFamily> Collect() const { return registry_.Collect(); }

 private:
  // Kept from a model's first step, because finding a series by its labels allocates.
  struct ModelSeries {
    prometheus::Counter* steps;
    prometheus::Gauge* gradient_norm;
    prometheus::Histogram* prepare;
    prometheus::Histogram* commit;
    prometheus::Histogram* apply;
  };

  const ModelSeries& SeriesOf(const std::string& model) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // These synchronize themselves.
  prometheus::Registry registry_;
  prometheus::Family<prometheus::Counter>& steps_;
  prometheus::Family<prometheus::Gauge>& gradient_norms_;
  prometheus::Family<prometheus::Histogram>& stage_times_;
  prometheus::Family<prometheus::Counter>& refusals_;
  prometheus::Family<prometheus::Counter>& snapshots_;
  prometheus::Histogram& snapshot_time_;
  prometheus::Counter& received_bytes_;
  prometheus::Counter& sent_bytes_;

  // Held while a model's series are used, so that none is removed meanwhile.
  absl::Mutex mutex_;
  absl::flat_hash_map<std::string, ModelSeries> models_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace stepwell::server
