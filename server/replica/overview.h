// What a server shows its operator, beyond what GetStatus tells a client.

#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/partition/model_memory.h"
#include "stepwell/v1/service.pb.h"
#include "storage/record_store.h"

namespace stepwell::server {

struct CheckpointSummary {
  uint64_t count = 0;
  uint64_t bytes = 0;
  std::vector<v1::Checkpoint> latest;  // A few, newest first.
};

struct ModelOverview {
  v1::ModelStatus status;
  // It does not exist yet, and its workers are in the lobby. `status` has only its name, its mode,
  // those workers and what they wait for.
  bool forming = false;
  // Since the open round's first push, or the first worker's coming. Zero if nobody waits.
  absl::Duration waiting;
  // Since the latest step, or since the model was loaded or opened if that is later.
  absl::Duration idle;
  // Since the latest snapshot, or since the model was loaded if that is later.
  absl::Duration snapshot_age;
  // Why a round was dropped, if one has been since the latest step.
  absl::Status dropped;
  ModelMemory memory;  // On this server.
  CheckpointSummary checkpoints;
};

// A follower's replica of a model.
struct PartOverview {
  std::string model;
  uint64_t step = 0;  // The latest that it has voted for.
  uint64_t votes = 0;
  absl::Duration preparing;  // For all those votes.
  ModelMemory memory;
};

struct Overview {
  // Without models. On a lead, `shards` has what each last said of itself, about a second ago.
  v1::GetStatusResponse server;
  uint32_t shard = 0;
  uint32_t shards = 1;
  std::string lead;  // Its address, in a cluster.

  uint64_t shared_memory_bytes = 0;
  uint64_t held_bytes = 0;  // By the allocator, in use or pooled.
  uint64_t delta_encodings = 0;
  uint64_t disk_needed_bytes = 0;  // With less free, pushes are refused.
  storage::VolumeStats volume;

  std::vector<ModelOverview> models;  // On a lead.
  std::vector<PartOverview> parts;    // On a follower.
};

}  // namespace stepwell::server
