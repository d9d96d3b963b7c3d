// What a server says about itself, its copies and backups, and its models and their checkpoints.

#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "stepwell/model.h"

namespace stepwell {
inline namespace client {

struct WorkerStatus {
  std::string name;
  // It has a push in the open round.
  bool pushed = false;
  bool finished = false;
  // The step of its last committed push.
  uint64_t global_step = 0;
  // It has not finished, but its lease has run out, so nothing waits for it. Never in Sync.
  bool lapsed = false;
  // How many of its latest pushes in a row were turned away as late or too stale.
  uint64_t turned_away = 0;
};

// Over all shards.
struct TableStatus {
  std::string name;
  uint32_t dim = 0;
  DeviceKind device = DeviceKind::kCpu;
  // The rows that are stored, which for a while include some that have expired.
  uint64_t rows = 0;
  // Their size with their optimizer state, and the memory that the table holds.
  uint64_t bytes = 0;
  uint64_t memory_bytes = 0;
  // For a table on disk: how many rows were, and were not, found in the cache since the model was
  // loaded.
  uint64_t cache_hits = 0;
  uint64_t cache_misses = 0;
  // In a cluster, `rows` for each shard.
  std::vector<uint64_t> shard_rows;
  // As in Table.
  RowType dtype = RowType::kF32;
  std::optional<uint64_t> max_rows = std::nullopt;
  uint32_t admit_after = 1;
  std::optional<uint64_t> expire_after = std::nullopt;
  // The earliest step that a scan may give as `since`.
  uint64_t earliest_since = 0;
  // The rows that `max_rows` has evicted since the model was loaded.
  uint64_t evictions = 0;
};

struct ModelStatus {
  std::string name;
  std::string run_id;
  uint64_t generation = 0;
  uint64_t global_step = 0;
  Mode mode;
  // Its kind in lower case, such as "adamw" or "rowwise_adagrad", or "none".
  std::string optimizer;
  uint32_t tensors = 0;
  // The number of elements in all parameters.
  uint64_t parameters = 0;
  // Over all shards, with its tables.
  uint64_t memory_bytes = 0;
  std::vector<WorkerStatus> workers;
  // For people: `worker "1" to push`. Empty unless a push is waiting for its round, or the
  // model for a shard.
  std::string waiting_for;
  bool finished = false;
  // A step has left a value that is not finite. Pushes are refused until the model is restored.
  bool diverged = false;
  uint64_t snapshot_step = 0;
  uint64_t journal_bytes = 0;
  // In a cluster, the bytes of parameters, buffers and tables on each shard.
  std::vector<uint64_t> shard_bytes;
  // Why the model cannot go on, if a shard has lost its part.
  std::string problem;
  // The latest step. Its `staleness` is the highest of any contributor.
  std::optional<Reply> last_step;
  std::vector<TableStatus> tables;
  // It was idle, and has left memory to make room. Its next call brings it back.
  bool unloaded = false;
  // The time since it last stepped, or was opened or loaded.
  absl::Duration idle;
  // Its values are published, and `global_step` is its version. It has no mode or optimizer.
  bool published = false;
};

enum class CopyRole : uint8_t {
  kPrimary,
  kInSync,      // A standby that has every change that was acknowledged, and so can be promoted.
  kCatchingUp,  // A standby that does not yet.
};

// One of the servers that hold a shard.
struct CopyStatus {
  std::string address;
  CopyRole role = CopyRole::kCatchingUp;
  // How long since the state in its memory was the primary's.
  absl::Duration lag;
  // How often it has compared the hash of its state with the primary's, and found a difference.
  uint64_t comparisons = 0;
  uint64_t mismatches = 0;
};

// The copies of one shard, as one of them sees it.
struct ReplicationStatus {
  // Rises each time that a copy becomes the primary.
  uint64_t term = 0;
  // The server whose view this is, and then the others. A standby has figures only of itself.
  std::vector<CopyStatus> copies;
  uint32_t min_copies = 1;
  // What it waits for, or why a standby cannot join. Empty if all is well.
  std::string problem;
};

// Every model of a server or a cluster, each at one step, in a directory or a bucket.
struct BackupInfo {
  std::string name;
  // Names the server, or the cluster, that made it.
  std::string series;
  absl::Time created;
  uint32_t shards = 0;
  // The step of each model, by name.
  std::map<std::string, uint64_t> models;
  // Its whole size, and how much of that no earlier backup had.
  uint64_t bytes = 0;
  uint64_t uploaded_bytes = 0;
  // Why it cannot be restored, or which models it lacks or has only as they were earlier.
  std::string problem;
};

struct BackupStatus {
  // As in --backup-to.
  std::string destination;
  // The newest backup that this server made.
  std::optional<BackupInfo> last = std::nullopt;
  // The time since `last` was last known to have every change or, if there is no backup, since the
  // server started.
  absl::Duration age;
  absl::Duration interval;
  // Why the latest attempt failed. Empty if it did not.
  std::string problem;
};

// One server of a cluster. Its figures are 0 if it did not answer.
struct ShardStatus {
  std::string address;
  // Why models cannot use it. Empty if it is well.
  std::string problem;
  uint64_t memory_limit_bytes = 0;
  uint64_t memory_reserved_bytes = 0;
  uint64_t disk_free_bytes = 0;
  std::optional<ReplicationStatus> replication = std::nullopt;
};

// A server that is alone, or the lead of a cluster. Without its lead, a cluster lists no models.
struct ServerStatus {
  std::string version;
  // "journal" or "snapshot".
  std::string durability;
  std::string simd;
  // The part of --memory-limit that is for tensors, and how much of it is spoken for.
  uint64_t memory_limit_bytes = 0;
  uint64_t memory_reserved_bytes = 0;
  uint64_t disk_free_bytes = 0;
  // Why storage refuses writes. Empty if it is well.
  std::string storage_error;
  // By name.
  std::vector<ModelStatus> models;
  // In order. Empty for a server that is alone.
  std::vector<ShardStatus> shards;
  // The copies that are in sync, with the primary: the least over the shards. 1 without an arbiter.
  uint32_t copies = 1;
  // Empty without an arbiter.
  std::optional<ReplicationStatus> replication = std::nullopt;
  // Empty without --backup-to.
  std::optional<BackupStatus> backup = std::nullopt;
};

// A shard's change of primary. The addresses are those that the copies advertise.
struct Handover {
  std::string from;
  std::string to;
  uint64_t term = 0;
};

struct CheckpointInfo {
  std::string name;
  uint64_t global_step = 0;
  absl::Time created;
  uint64_t bytes = 0;
  // Made by the server's timer, which also removes it in time.
  bool automatic = false;
};

// Where a model stands after a restore.
struct Restored {
  uint64_t generation = 0;
  uint64_t global_step = 0;
  // The checkpoint that holds the state that was replaced.
  std::string saved_as;
};

}  // namespace client
}  // namespace stepwell
