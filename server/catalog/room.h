// Taking memory or disk from some models for the sake of a call. Each returns whether it has freed
// any, and frees none if all that there is would not meet the `shortfall`. They block.

#pragma once

#include <memory>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "server/catalog/model.h"

namespace stepwell::server {

// Unloads the model that has been idle longest, other than `needy`, or else empties tables' caches.
bool FreeMemory(const absl::Status& shortfall, const std::string& needy,
                std::span<const std::shared_ptr<Model>> models, Workspace& workspace);

// Takes snapshots, which empty the logs.
bool FreeDisk(const absl::Status& shortfall, std::span<const std::shared_ptr<Model>> models);

}  // namespace stepwell::server
