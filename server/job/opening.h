// What a worker's Open does to a model that exists.

#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "server/commit/committer.h"
#include "server/rounds/coordinator.h"

namespace stepwell::server {

// The entry that would seat the worker, or why it gets no seat. `declared` are the request's
// tensors.
//
// An imported model has no optimizer, and knows only the names and shapes of its tensors. Its first
// worker supplies the rest. This function commits that, and any changes to tables. Blocks.
absl::StatusOr<stored::Opened> PlanOpen(const v1::OpenRequest& request, const TensorList& declared,
                                        const Coordinator& coordinator, Committer& committer);

// The answer to the Open, once that entry has been applied.
v1::OpenResponse::Opened DescribeSeat(const std::string& worker, const stored::ModelHeader& header,
                                      const Coordinator& coordinator, uint64_t volume);

// The refusal of a seat that a live worker in another process has.
absl::Status SeatIsTaken();
// The refusal of an Open that arrives after a later Open from the same process.
absl::Status OpenIsLate();

}  // namespace stepwell::server
