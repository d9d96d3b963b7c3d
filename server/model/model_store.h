#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/model/blob_store.h"
#include "server/model/cluster.h"
#include "server/model/reading.h"
#include "server/shard/row_query.h"
#include "stepwell/stored/records.pb.h"

namespace stepwell::server {

// One step of a model, held still while it is written out.
struct Image {
  stored::Manifest manifest;
  std::unique_ptr<ChunkSource> chunks;
  uint64_t remote_capture = 0;  // Names what the followers hold, unless they have written it.
  uint64_t row_bytes = 0;       // On the lead, those of all the shards.
};

// One model's records: its snapshot and its checkpoints. The model exists exactly while its
// snapshot does. In a cluster the followers write their parts first, so the lead's record commits
// them all. Thread-safe; every call blocks on I/O.
class ModelStore {
 public:
  ModelStore(Cluster& cluster, uint64_t id)
      : cluster_(cluster),
        volume_(cluster.context().volume),
        id_(id),
        blobs_(cluster.context(), id) {}

  // The ids of the models. Removes what an interrupted delete left of any other on this server.
  static absl::StatusOr<std::vector<uint64_t>> ListAndSweep(Cluster& cluster);

  const BlobStore& blobs() const { return blobs_; }
  // Removes those of the blobs `keys` that neither a record nor the `current` state, which is later
  // than their listing, needs. Not while a record is being saved.
  absl::Status PruneBlobs(const std::vector<std::string>& keys,
                          const stored::ModelHeader& current) const;

  absl::StatusOr<storage::LoadedRecord> LoadSnapshot() const;
  // Replaces the snapshot atomically. The journal entries that it includes can then be dropped.
  absl::Status SaveSnapshot(const Image& image) const;

  // Oldest first.
  absl::StatusOr<std::vector<v1::Checkpoint>> ListCheckpoints() const;
  absl::StatusOr<stored::Manifest> DescribeCheckpoint(const std::string& name) const;
  absl::StatusOr<storage::LoadedRecord> LoadCheckpoint(const std::string& name) const;
  // The checkpoint that `request` names as an update, streamed from the disks.
  absl::StatusOr<Reading> ReadCheckpoint(const v1::PullRequest& request) const;
  absl::StatusOr<Reading> LookUpInCheckpoint(const std::string& name, const RowQuery& query,
                                             bool records) const;
  // Saves under the name in the manifest's `checkpoint`, and returns that with the rest filled in.
  absl::StatusOr<v1::Checkpoint> SaveCheckpoint(Image image) const;
  absl::Status RemoveCheckpoint(const std::string& name) const;
  // Rises after each of those two. Does not block.
  uint64_t checkpoint_edits() const { return checkpoint_edits_; }

  // Adds the checkpoints to a Prune order, and gives it. Not while a record is being saved.
  absl::Status PruneFollowers(peer::Order&& order) const;

  // The commit of a delete.
  absl::Status RemoveSnapshot() const;
  // Removes the checkpoints, blobs and journal of a model that no longer has a snapshot.
  absl::Status RemoveRemains() const;

 private:
  absl::Status Save(const std::string& key, const Image& image) const;
  absl::StatusOr<std::vector<stored::Manifest>> DescribeCheckpoints() const;
  std::string SnapshotKey() const;
  std::string CheckpointKey(const std::string& name) const;

  Cluster& cluster_;
  storage::Volume& volume_;
  const uint64_t id_;
  const BlobStore blobs_;
  mutable std::atomic<uint64_t> checkpoint_edits_ = 0;
};

// The model ids in the keys under `prefix`, such as "snapshot/".
absl::StatusOr<std::set<uint64_t>> ListIds(storage::Recorder& recorder, const std::string& prefix);

}  // namespace stepwell::server
