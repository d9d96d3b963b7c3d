// Making a new model's replicas, which count only once its catalog entry is written.

#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "server/catalog/recovery.h"
#include "server/job/job.h"

namespace stepwell::server {

// What would make the creation fail, so that every worker hears of it at once, and not only the
// first in order.
absl::Status CheckCreation(const v1::Hyperparameters& hyperparameters, const TensorList& tensors,
                           Context& context);

// Gives every shard its part of the values that `receive` brings. `header` has the model's id.
// Blocks.
absl::StatusOr<Recovered> Populate(Cluster& cluster,
                                   const std::shared_ptr<storage::ModelFolder>& folder,
                                   stored::ModelHeader header, const TensorListRef& tensors,
                                   const Attachments& attachments, ReceiveValues receive);

}  // namespace stepwell::server
