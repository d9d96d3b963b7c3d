#pragma once

#include <cstddef>
#include <string>

#include "server/model/overview.h"
#include "server/telemetry/metrics.h"

namespace stepwell::server {

inline constexpr size_t kMostModelsShown = 24;
inline constexpr size_t kMostWorkersShown = 16;  // For each model: the awaited, then the slowest.

// The JSON that page/status.js draws, of the models whose names start with `model_prefix`.
std::string PageData(const Metrics& metrics, Overview overview, const std::string& model_prefix);

}  // namespace stepwell::server
