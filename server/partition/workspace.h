#pragma once

#include <cstdint>
#include <filesystem>
#include <utility>

#include "server/partition/compute_pool.h"
#include "server/partition/delta_base.h"
#include "server/partition/disk_device.h"
#include "server/partition/limits.h"
#include "server/tables/row_space.h"
#include "tensor/cpu_device.h"
#include "tensor/memory_budget.h"

namespace stepwell::server {

// The memory, threads and scratch space that all the partitions of a server share. Thread-safe.
struct Workspace {
  Workspace(uint64_t memory, int threads, std::filesystem::path scratch_dir,
            MemoryObserver* observer = nullptr)
      : budget(memory),
        ring_share(memory / 16),
        device(memory),
        disk(scratch_dir),
        pool(threads),
        rows(budget, device,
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
  DeltaBases delta_bases{budget, device};
  DiskDevice disk;
  ComputePool pool;
  RowSpace rows;
  const std::filesystem::path scratch_dir;
};

}  // namespace stepwell::server
