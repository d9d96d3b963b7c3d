#pragma once

#include <prometheus/metric_family.h>

#include <map>
#include <span>
#include <string>
#include <vector>

#include "server/telemetry/activity.h"

namespace stepwell::server {

// Gathers samples, in any order, into the families of one scrape. Names get the prefix `stepwell_`.
class Exposition {
 public:
  using Labels = std::vector<prometheus::ClientMetric::Label>;

  template <typename Number>
  void Gauge(const char* name, const char* help, const Labels& labels, Number value) {
    Add(prometheus::MetricType::Gauge, name, help, labels).gauge.value = static_cast<double>(value);
  }

  template <typename Number>
  void Counter(const char* name, const char* help, const Labels& labels, Number value) {
    Add(prometheus::MetricType::Counter, name, help, labels).counter.value =
        static_cast<double>(value);
  }

  template <const auto& kEdges>
  void Histogram(const char* name, const char* help, const Labels& labels,
                 const Distribution<kEdges>& values) {
    Fill(Add(prometheus::MetricType::Histogram, name, help, labels).histogram, kEdges,
         values.counts, values.sum);
  }

  // In the text format.
  std::string Finish() &&;

 private:
  static void Fill(prometheus::ClientMetric::Histogram& histogram, std::span<const double> bounds,
                   std::span<const uint64_t> counts, double sum);
  prometheus::ClientMetric& Add(prometheus::MetricType type, const char* name, const char* help,
                                const Labels& labels);

  std::map<std::string, prometheus::MetricFamily> families_;
};

}  // namespace stepwell::server
