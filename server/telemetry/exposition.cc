#include "server/telemetry/exposition.h"

#include <prometheus/text_serializer.h>

#include <limits>
#include <utility>

#include "absl/strings/str_cat.h"

namespace stepwell::server {

prometheus::ClientMetric& Exposition::Add(prometheus::MetricType type, const char* name,
                                          const char* help, const Labels& labels) {
  const auto [entry, is_new] = families_.try_emplace(name);
  if (is_new) entry->second = {.name = absl::StrCat("stepwell_", name), .help = help, .type = type};
  prometheus::ClientMetric& metric = entry->second.metric.emplace_back();
  metric.label = labels;
  return metric;
}

void Exposition::Fill(prometheus::ClientMetric::Histogram& histogram,
                      std::span<const double> bounds, std::span<const uint64_t> counts,
                      double sum) {
  histogram.sample_sum = sum;
  for (size_t bucket = 0; bucket < counts.size(); ++bucket) {
    histogram.sample_count += counts[bucket];
    const bool bounded = bucket < bounds.size();
    histogram.bucket.push_back(
        {histogram.sample_count,
         bounded ? bounds[bucket] : std::numeric_limits<double>::infinity()});
  }
}

std::string Exposition::Finish() && {
  std::vector<prometheus::MetricFamily> families;
  families.reserve(families_.size());
  for (auto& [name, family] : families_) families.push_back(std::move(family));
  return prometheus::TextSerializer().Serialize(families);
}

}  // namespace stepwell::server
