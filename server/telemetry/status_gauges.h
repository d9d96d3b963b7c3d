#pragma once

#include <prometheus/metric_family.h>

#include <vector>

#include "stepwell/v1/service.pb.h"

namespace stepwell::server {

// `status` as Prometheus gauges. They are made afresh for each scrape, so they cost a step nothing
// and cannot outlive their model.
std::vector<prometheus::MetricFamily> StatusGauges(const v1::GetStatusResponse& status);

}  // namespace stepwell::server
