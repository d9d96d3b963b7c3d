#include "server/tables/row_space.h"

#include <algorithm>

#include "absl/time/clock.h"

namespace stepwell::server {

std::shared_ptr<const MemoryBudget::Reservation> RowSpace::ReserveForDatabases() {
  const absl::MutexLock lock(&mu_);
  std::shared_ptr<MemoryBudget::Reservation> memory = database_memory_.lock();
  if (memory) return memory;
  memory = std::make_shared<MemoryBudget::Reservation>(budget);
  if (memory->TryGrow(std::min(budget.limit() / 4, uint64_t{1} << 30))) database_memory_ = memory;
  return memory;
}

bool RowSpace::ClaimCaches() {
  int64_t end = claim_ends_at_;
  const absl::Time now = absl::Now();
  return absl::ToUnixNanos(now) >= end &&
         claim_ends_at_.compare_exchange_strong(end, absl::ToUnixNanos(now + absl::Seconds(10)));
}

bool RowSpace::CachesAreClaimed() const { return absl::GetCurrentTimeNanos() < claim_ends_at_; }

}  // namespace stepwell::server
