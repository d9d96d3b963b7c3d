#pragma once

#include <cstdint>
#include <filesystem>
#include <utility>

#include "server/shard/compute_pool.h"
#include "server/shard/disk_device.h"
#include "server/tables/row_space.h"
#include "tensor/cpu_device.h"
#include "tensor/memory_budget.h"

namespace stepwell::server {

// The memory, threads and scratch space that all the shards of a server share. Thread-safe.
struct Workspace {
  Workspace(uint64_t memory, int threads, std::filesystem::path scratch_dir,
            MemoryObserver* observer = nullptr, storage::Volume* volume = nullptr)
      : budget(memory),
        ring_share(memory / 16),
        device(memory),
        disk(scratch_dir),
        rows(budget, device, volume),
        pool(threads),
        scratch_dir(std::move(scratch_dir)) {
    device.SetObserver(observer);
  }

  MemoryBudget budget;
  // A cap on the part of `budget` that is shared with clients, which only they can give back.
  MemoryBudget ring_share;
  CpuDevice device;
  DiskDevice disk;
  RowSpace rows;
  ComputePool pool;
  const std::filesystem::path scratch_dir;
};

}  // namespace stepwell::server
