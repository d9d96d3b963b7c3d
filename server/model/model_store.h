#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/model/reading.h"
#include "stepwell/stored/records.pb.h"
#include "storage/volume.h"

namespace stepwell::server {

// One model's records on a volume: its snapshot and its checkpoints. The model exists exactly while
// its snapshot does. Thread-safe; every call blocks on I/O.
class ModelStore {
 public:
  ModelStore(storage::Volume& volume, uint64_t id) : volume_(volume), id_(id) {}

  // The ids of the models on `volume`. Removes what an interrupted delete left of any other.
  static absl::StatusOr<std::vector<uint64_t>> ListAndSweep(storage::Volume& volume);

  absl::StatusOr<storage::LoadedRecord> LoadSnapshot(Device& device) const;
  // Replaces the snapshot atomically. The journal entries that it includes can then be dropped.
  absl::Status SaveSnapshot(stored::Manifest manifest, ChunkSource& chunks) const;

  // Oldest first.
  absl::StatusOr<std::vector<v1::Checkpoint>> ListCheckpoints() const;
  absl::StatusOr<stored::Manifest> DescribeCheckpoint(const std::string& name) const;
  absl::StatusOr<storage::LoadedRecord> LoadCheckpoint(const std::string& name,
                                                       Device& device) const;
  // A checkpoint as an update, streamed from the disk.
  absl::StatusOr<Reading> ReadCheckpoint(const std::string& name, bool with_state,
                                         Device& device) const;
  // Saves under the name in `manifest.checkpoint()`, and returns that with the rest filled in.
  absl::StatusOr<v1::Checkpoint> SaveCheckpoint(stored::Manifest manifest,
                                                ChunkSource& chunks) const;
  absl::Status RemoveCheckpoint(const std::string& name) const;

  // The commit of a delete.
  absl::Status RemoveSnapshot() const;
  // Removes the checkpoints and the journal of a model that no longer has a snapshot.
  absl::Status RemoveRemains() const;

 private:
  std::string SnapshotKey() const;
  std::string CheckpointKey(const std::string& name) const;

  storage::Volume& volume_;
  const uint64_t id_;
};

}  // namespace stepwell::server
