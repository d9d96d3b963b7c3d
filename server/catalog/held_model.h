#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/commit/cluster.h"
#include "storage/volume/model_folder.h"

namespace stepwell::server {

// What every shard stores of a model at one step, kept from being freed while a backup reads it. It
// must not outlive the catalog.
struct HeldModel {
  stored::CatalogEntry entry;  // Its snapshot is of that step, and no log is needed.
  uint64_t step = 0;
  std::vector<stored::CheckpointEntry> checkpoints;
  // By shard: the snapshot, the checkpoints' records, and on the lead the blobs. A follower's are
  // read through the lead, and it lets them go if none has been read for ten minutes.
  std::vector<std::vector<std::unique_ptr<storage::HeldRecord>>> records;
  // The keys of the blobs that each of the lead's records refers to, by the record's number.
  std::map<uint64_t, std::set<std::string>> blobs;
  // Checkpoints that are left out, since they are damaged.
  std::vector<std::string> damaged_checkpoints;
};

// Holds the model's records. Call it in the model's turn, once the snapshot has all its changes.
// Blocks.
absl::StatusOr<HeldModel> HoldModel(Cluster& cluster,
                                    const std::shared_ptr<storage::ModelFolder>& folder,
                                    const stored::CatalogEntry& entry,
                                    std::vector<stored::CheckpointEntry> checkpoints);

// Marks as damaged each checkpoint that needs a record which is not held. DataLoss if the snapshot
// needs one.
absl::Status LeaveOutIncomplete(HeldModel& held);

}  // namespace stepwell::server
