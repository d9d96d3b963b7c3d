#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "server/replica/overview.h"
#include "server/telemetry/metrics.h"

namespace stepwell::server {

// With those of Activity, these bound a scrape whatever users name or report.
inline constexpr size_t kMostModelsScraped = 100;
inline constexpr size_t kMostWorkersScraped = 8;  // For each model, in each metric.

// The metrics, in Prometheus's text format. `overview` is absent while the server recovers or
// stops. The series are made afresh each time, so none can outlive its model. docs/metrics.md lists
// them. `ready` is as /readyz has it. Only the models whose names start with `model_prefix` have
// series; if it is unset, none has.
std::string Scrape(const Metrics& metrics, std::optional<Overview> overview, bool ready,
                   const std::optional<std::string>& model_prefix);

}  // namespace stepwell::server
