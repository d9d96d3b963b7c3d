#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/commit/cluster.h"
#include "server/partition/row_query.h"
#include "server/replica/reading.h"
#include "server/replica/record_tables.h"
#include "storage/volume/model_folder.h"

namespace stepwell::server {

// One model's checkpoints. Each is only a name for the record of a snapshot, so making one copies
// nothing. Thread-safe, provided that one thread at a time changes them. Calls block, unless they
// say otherwise.
class Checkpoints {
 public:
  Checkpoints(Cluster& cluster, std::shared_ptr<storage::ModelFolder> folder, std::string model);

  // Reads them from the disk. One that is damaged is listed with no record, so that it can be
  // removed.
  absl::Status Load();

  // These three do not block. List has the oldest first.
  std::vector<stored::CheckpointEntry> List() const;
  absl::StatusOr<stored::CheckpointEntry> Find(const std::string& name) const;
  CheckpointSummary Summarize() const;

  // Adds `entry`, whose name is free, with the step and size of its record and the present time.
  absl::StatusOr<v1::Checkpoint> Add(stored::CheckpointEntry entry);
  // Removes the name. The record stays until the next prune.
  absl::Status Remove(const std::string& name);

  // The checkpoint that `request` names as an update, streamed from the disks.
  absl::StatusOr<Reading> Read(const v1::PullRequest& request) const;
  absl::StatusOr<Reading> LookUp(const v1::LookupRequest& request, const RowQuery& query) const;
  // Lets go of the files that lookups have left open.
  void CloseTables() { tables_.Close(); }
  // Reads all of the checkpoint's record on every shard, and returns the lead's manifest.
  absl::StatusOr<stored::Manifest> Verify(const stored::CheckpointEntry& checkpoint) const;

 private:
  peer::Request NewRequest() const;
  // The error for a failed read. If the checkpoint was removed or replaced meanwhile, it says that,
  // and reports no data loss.
  absl::Status Explain(const absl::Status& failure, const stored::CheckpointEntry& read) const;

  Cluster& cluster_;
  Context& context_;
  const std::shared_ptr<storage::ModelFolder> folder_;
  const std::string model_;
  mutable RecordTables tables_{context_, *folder_};

  mutable absl::Mutex mu_;
  std::vector<stored::CheckpointEntry> entries_ ABSL_GUARDED_BY(mu_);
};

}  // namespace stepwell::server
