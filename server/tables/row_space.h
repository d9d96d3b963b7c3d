#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "storage/row_store.h"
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

  // As Volume::NewRowStore.
  using MakeStore = std::function<absl::StatusOr<std::unique_ptr<storage::RowStore>>(uint64_t)>;

  // `budget` and `device` must outlive it.
  RowSpace(MemoryBudget& budget, Device& device, MakeStore make_store, ForEach for_each)
      : budget(budget),
        cache_share(budget.limit() / 8 * 3),
        device(device),
        for_each(std::move(for_each)),
        make_store_(std::move(make_store)) {}

  // Blocks.
  absl::StatusOr<Store> NewStore();

  // For what has another way to go: grows `memory` only if that leaves some for what has none.
  bool TryGrowIntoSpare(MemoryBudget::Reservation& memory, uint64_t bytes) const {
    return memory.TryGrowIntoSpare(bytes, /*margin=*/budget.limit() / 8);
  }

  // Whether the caches are to be emptied for a call that found no memory. A claim lasts ten
  // seconds, in which there is no other, or a call that can never fit would be repeated until its
  // timeout.
  bool ClaimCaches();

  // While it is true caches must not grow, since they cannot be emptied again.
  bool CachesAreClaimed() const;

  MemoryBudget& budget;
  // A cap on the part of `budget` for the caches of tables that set no size for theirs.
  MemoryBudget cache_share;
  Device& device;
  const ForEach for_each;

 private:
  const MakeStore make_store_;
  std::atomic<int64_t> claim_ends_at_ = 0;  // In nanoseconds of Unix time.
  absl::Mutex mu_;
  std::weak_ptr<MemoryBudget::Reservation> store_memory_ ABSL_GUARDED_BY(mu_);
};

}  // namespace stepwell::server
