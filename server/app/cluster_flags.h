// The values of the settings that only a cluster, or a test of one, needs.

#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/replica/point.h"

namespace stepwell::server {

// Reads "a:7450, b:7450".
absl::StatusOr<std::vector<std::string>> ParseCluster(const std::string& text);

// Reads "prepared:3". The function kills this process the third time that it is given that point.
absl::StatusOr<std::function<void(Point)>> ParseFailPoint(const std::string& text);

}  // namespace stepwell::server
