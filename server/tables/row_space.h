#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "tensor/buffer.h"
#include "tensor/memory_budget.h"

namespace stepwell::server {

// The memory that all the tables of a server share. Thread-safe.
class RowSpace {
 public:
  // Calls its second argument for each index below its first, on as many threads as it has.
  using ForEach = std::function<void(size_t, absl::FunctionRef<void(size_t)>)>;

  // `budget` and `device` must outlive it.
  RowSpace(MemoryBudget& budget, Device& device, ForEach for_each)
      : budget(budget),
        cache_share(budget.limit() / 8 * 3),
        device(device),
        for_each(std::move(for_each)) {}

  // The memory that all tables on disk lend to their databases, for as long as any of them keeps
  // this. It is empty if there is none to spare, and they are then slower.
  std::shared_ptr<const MemoryBudget::Reservation> ReserveForDatabases();

  // Grows `memory` for a caller that can do without it, such as a cache. Fails if too little would
  // be left for callers that cannot.
  bool TryGrowIntoSpare(MemoryBudget::Reservation& memory, uint64_t bytes) const {
    return memory.TryGrowIntoSpare(bytes, /*margin=*/budget.limit() / 8);
  }

  // Returns whether a call that found no memory may have the caches emptied. That is granted at
  // most once in ten seconds. Otherwise a call that can never fit would be repeated until its
  // timeout.
  bool ClaimCaches();

  // Whether a claim is in force. Caches must not grow meanwhile, since they could not be emptied
  // again.
  bool CachesAreClaimed() const;

  MemoryBudget& budget;
  // A cap on the part of `budget` for the caches of tables that set no size for theirs.
  MemoryBudget cache_share;
  Device& device;
  const ForEach for_each;

 private:
  std::atomic<int64_t> claim_ends_at_ = 0;  // In nanoseconds of Unix time.
  absl::Mutex mu_;
  std::weak_ptr<MemoryBudget::Reservation> database_memory_ ABSL_GUARDED_BY(mu_);
};

}  // namespace stepwell::server
