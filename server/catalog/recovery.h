#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "server/commit/committer.h"
#include "server/rounds/coordinator.h"

namespace stepwell::server {

// A model as its lead has recovered it.
struct Recovered {
  std::unique_ptr<Committer> committer;
  Coordinator coordinator;
  uint64_t snapshot_step = 0;
};

// Loads the snapshot that `entry` names and replays its log, while the followers do the same. It
// uses the reservation `memory`, and grows that if need be. Blocks.
absl::StatusOr<Recovered> Recover(Cluster& cluster,
                                  const std::shared_ptr<storage::ModelFolder>& folder,
                                  const stored::CatalogEntry& entry,
                                  MemoryBudget::Reservation memory);

// An entry for a model whose own is damaged, made from its newest record that can be read. Blocks.
stored::CatalogEntry RebuildEntry(Context& context, storage::ModelFolder& folder);

}  // namespace stepwell::server
