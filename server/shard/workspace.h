#pragma once

#include <cstdint>
#include <filesystem>
#include <utility>

#include "base/check.h"
#include "server/shard/compute_pool.h"
#include "server/shard/disk_device.h"
#include "server/shard/limits.h"
#include "server/tables/row_space.h"
#include "storage/volume.h"
#include "tensor/cpu_device.h"
#include "tensor/memory_budget.h"

namespace stepwell::server {

// The memory, threads and scratch space that all the shards of a server share. Thread-safe.
struct Workspace {
  // Without a `volume`, no table can be on disk.
  Workspace(uint64_t memory, int threads, std::filesystem::path scratch_dir,
            MemoryObserver* observer = nullptr, storage::Volume* volume = nullptr)
      : budget(memory),
        ring_share(memory / 16),
        device(memory),
        disk(scratch_dir),
        pool(threads),
        rows(
            budget, device,
            [volume](uint64_t bytes) {
              STEPWELL_CHECK(volume != nullptr);
              return volume->NewRowStore(bytes);
            },
            [this](size_t count, auto work) { pool.ForEach(count, UINT64_MAX, work); }),
        scratch_dir(std::move(scratch_dir)) {
    device.SetObserver(observer);
  }

  MemoryBudget budget;
  // A cap on the part of `budget` that is shared with clients, which only they can give back.
  MemoryBudget ring_share;
  // Outside `budget`, so that small lookups go on when that is used up.
  MemoryBudget lookup_allowance{kUncountedRowBytes};
  CpuDevice device;
  DiskDevice disk;
  ComputePool pool;
  RowSpace rows;
  const std::filesystem::path scratch_dir;
};

}  // namespace stepwell::server
