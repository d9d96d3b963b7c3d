#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "storage/volume.h"
#include "tensor/buffer.h"
#include "tensor/memory_budget.h"

namespace stepwell::server {

// The memory and disk that all the tables of a server share. Thread-safe.
class RowSpace {
 public:
  // A row store, and the claim on the memory that it shares with the others.
  struct Store {
    std::shared_ptr<MemoryBudget::Reservation> memory;
    std::unique_ptr<storage::RowStore> rows;
  };

  // Calls its second argument for each index below its first, on as many threads as it has.
  using ForEach = std::function<void(size_t, absl::FunctionRef<void(size_t)>)>;

  // All must outlive it. Without a `volume`, no table can be on disk.
  RowSpace(MemoryBudget& budget, Device& device, storage::Volume* volume, ForEach for_each)
      : budget(budget),
        cache_share(budget.limit() / 8 * 3),
        device(device),
        for_each(std::move(for_each)),
        volume_(volume) {}

  // Blocks.
  absl::StatusOr<Store> NewStore();

  // For what has another way to go: grows `memory` only if that leaves some for what has none.
  bool TryGrowIntoSpare(MemoryBudget::Reservation& memory, uint64_t bytes) const {
    return budget.reserved() + bytes <= budget.limit() - budget.limit() / 8 &&
           memory.TryGrow(bytes);
  }

  MemoryBudget& budget;
  // A cap on the part of `budget` for the caches of tables that set no size for theirs.
  MemoryBudget cache_share;
  Device& device;
  const ForEach for_each;

 private:
  storage::Volume* const volume_;
  absl::Mutex mu_;
  std::weak_ptr<MemoryBudget::Reservation> store_memory_ ABSL_GUARDED_BY(mu_);
};

}  // namespace stepwell::server
