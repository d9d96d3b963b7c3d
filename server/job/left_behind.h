#pragma once

#include <string>

#include "server/rounds/coordinator.h"

namespace stepwell::server {

// Call this after each push of `worker` that is turned away. Logs a warning when the worker has
// been left behind, and again each time that its run of such pushes has grown tenfold.
void WarnIfLeftBehind(const std::string& model, const Coordinator& coordinator,
                      const std::string& worker);

}  // namespace stepwell::server
