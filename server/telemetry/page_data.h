#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "server/replica/overview.h"
#include "server/telemetry/metrics.h"

namespace stepwell::server {

inline constexpr size_t kMostModelsShown = 24;  // In full. The rest have only a summary.
// For each model. Of its workers, those that hold it up or are left behind come first.
inline constexpr size_t kMostWorkersShown = 16;
inline constexpr size_t kMostTablesShown = 32;

// The name of the model that a request for the page's data chooses: that of
// "/status.json/NAME_IN_HEX", and "" for "/status.json". Nothing for any other path. Hexadecimal
// passes through browsers and proxies as it is, whatever the name.
std::optional<std::string> ParseDataPath(std::string_view path);

// The JSON that page/status.js draws, of the models whose names start with `model_prefix`. The one
// named `chosen` is first, then those that are live, then the rest by how lately they were.
std::string PageData(const Metrics& metrics, Overview overview, const std::string& model_prefix,
                     const std::string& chosen);

}  // namespace stepwell::server
