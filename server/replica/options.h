#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "server/replica/copies.h"
#include "server/replica/point.h"
#include "tensor/memory_observer.h"

namespace stepwell::server {

enum class Durability {
  kJournal,   // An acknowledged step survives a crash.
  kSnapshot,  // A crash returns each model to its last snapshot, in a new generation.
};

// How a server keeps its models.
struct ModelOptions {
  size_t shards() const { return alone() ? 1 : cluster.size(); }
  bool alone() const { return cluster.size() <= 1; }
  // Of a shard of a cluster: where its primary was last heard to be.
  std::string AddressOf(size_t index) const {
    const std::string primary = copies != nullptr ? copies->PrimaryOf(index) : "";
    return primary.empty() ? cluster[index] : primary;
  }

  // The address of every shard, and which of them this server is.
  std::vector<std::string> cluster;
  uint32_t shard = 0;
  Copies* copies = nullptr;  // Null without an arbiter. It outlives the models.
  // If set, it adds to a status how the backups are going. It does not block.
  std::function<void(v1::GetStatusResponse&)> describe_backups;

  Durability durability = Durability::kJournal;
  absl::Duration snapshot_every = absl::Seconds(60);
  absl::Duration checkpoint_every = absl::Minutes(30);  // Zero for never.
  std::optional<int> keep_checkpoints;  // Of the automatic ones. If unset, they thin out.

  // For parameters, optimizer state, staged pushes and pinned copies, over all models.
  uint64_t tensor_memory = uint64_t{1} << 30;
  // The threads that work on one step, counting the one that closes its round.
  int threads = 1;
  // An existing directory for pushes that do not fit in memory. They leave no file behind.
  std::filesystem::path scratch_dir;
  // How long a reader may hold an old step without reading any of it.
  absl::Duration pin_lease = absl::Seconds(30);

  // How long an unfinished model must go without a call before it may have to leave memory.
  absl::Duration idle_after = absl::Seconds(30);

  MemoryObserver* memory_observer = nullptr;  // If set, it outlives the models.

  // What leases and grace are measured by. It never goes back, and only differences mean anything.
  std::function<absl::Time()> clock = [] {
    return absl::UnixEpoch() +
           absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
  };

  // For tests of recovery. If set, it is called at each Point, often in the middle of a commit.
  std::function<void(Point)> at_point;
  // For a simulation: no thread is started, and the owner calls Watch and Tend in their place.
  bool manual = false;
};

}  // namespace stepwell::server
