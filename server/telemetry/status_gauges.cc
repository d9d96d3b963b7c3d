#include "server/telemetry/status_gauges.h"

#include <prometheus/gauge.h>
#include <prometheus/registry.h>

#include <cstdint>

namespace stepwell::server {
namespace {

class GaugeSet {
 public:
  void Set(const char* name, const char* help, const prometheus::Labels& labels, uint64_t value) {
    auto& family = prometheus::BuildGauge().Name(name).Help(help).Register(registry_);
    family.Add(labels).Set(static_cast<double>(value));
  }

  std::vector<prometheus::MetricFamily> Collect() const { return registry_.Collect(); }

 private:
  prometheus::Registry registry_;
};

void AddWorkers(const v1::ModelStatus& model, GaugeSet& gauges) {
  uint64_t working = 0;
  uint64_t pushed = 0;
  uint64_t finished = 0;
  for (const v1::WorkerStatus& worker : model.workers()) {
    if (worker.finished()) {
      ++finished;
    } else if (worker.pushed()) {
      ++pushed;
    } else {
      ++working;
    }
  }
  const auto set = [&](const char* state, uint64_t count) {
    gauges.Set("stepwell_model_workers", "Workers that have a seat, by state.",
               {{"model", model.name()}, {"state", state}}, count);
  };
  set("working", working);
  set("pushed", pushed);
  set("finished", finished);
}

void AddModel(const v1::ModelStatus& model, GaugeSet& gauges) {
  const prometheus::Labels labels = {{"model", model.name()}};
  gauges.Set("stepwell_model_step", "The model's step.", labels, model.step());
  gauges.Set("stepwell_model_snapshot_step", "The step of the model's latest snapshot.", labels,
             model.snapshot_step());
  gauges.Set("stepwell_model_parameters", "Elements in all the model's parameters.", labels,
             model.parameters());
  gauges.Set("stepwell_model_memory_bytes", "Memory that the model holds.", labels,
             model.memory_bytes());
  gauges.Set("stepwell_model_journal_bytes", "Journal that a recovery would replay.", labels,
             model.journal_bytes());
  gauges.Set("stepwell_model_diverged", "1 if a step has left a parameter that is not finite.",
             labels, model.diverged() ? 1 : 0);
  AddWorkers(model, gauges);
}

}  // namespace

std::vector<prometheus::MetricFamily> StatusGauges(const v1::GetStatusResponse& status) {
  GaugeSet gauges;
  gauges.Set(
      "stepwell_server_info", "Always 1. The labels describe the server.",
      {{"version", status.version()}, {"durability", status.durability()}, {"simd", status.simd()}},
      1);
  gauges.Set("stepwell_memory_limit_bytes", "The part of the memory limit that is for tensors.", {},
             status.memory_limit_bytes());
  gauges.Set("stepwell_memory_reserved_bytes", "Tensor memory that is spoken for.", {},
             status.memory_reserved_bytes());
  gauges.Set("stepwell_disk_free_bytes", "Room left on the data directory's disk.", {},
             status.disk_free_bytes());
  gauges.Set("stepwell_storage_failed", "1 if storage refuses writes until the server restarts.",
             {}, status.storage_error().empty() ? 0 : 1);
  for (const v1::ModelStatus& model : status.models()) AddModel(model, gauges);
  return gauges.Collect();
}

}  // namespace stepwell::server
