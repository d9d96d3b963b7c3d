#include "server/tables/row_space.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/tables/short_of_memory.h"

namespace stepwell::server {

absl::StatusOr<RowSpace::Store> RowSpace::NewStore() {
  const uint64_t bytes = std::min(budget.limit() / 4, uint64_t{1} << 30);
  const absl::MutexLock lock(&mu_);
  Store store{.memory = store_memory_.lock()};
  if (!store.memory) {
    store.memory = std::make_shared<MemoryBudget::Reservation>(budget);
    if (!store.memory->TryGrow(bytes)) {
      return ShortOfMemory("tables on disk need ", FormatBytes(bytes), " of memory between ",
                           "them, which is not free; ", kRaiseMemoryLimit, ", or delete a model");
    }
    store_memory_ = store.memory;
  }
  ASSIGN_OR_RETURN(store.rows, make_store_(bytes));
  return store;
}

bool RowSpace::ClaimCaches() {
  int64_t end = claim_ends_at_;
  const absl::Time now = absl::Now();
  return absl::ToUnixNanos(now) >= end &&
         claim_ends_at_.compare_exchange_strong(end, absl::ToUnixNanos(now + absl::Seconds(10)));
}

bool RowSpace::CachesAreClaimed() const { return absl::GetCurrentTimeNanos() < claim_ends_at_; }

}  // namespace stepwell::server
