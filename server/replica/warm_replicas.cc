#include "server/replica/warm_replicas.h"

#include <utility>

namespace stepwell::server {

WarmReplicas::WarmReplicas(Scheduler& scheduler)
    : expiry_(scheduler, Scheduler::Lane::kPrompt, [this] { Clear(); }) {}

void WarmReplicas::Put(uint64_t model, WarmReplica warm) {
  const absl::MutexLock lock(&mu_);
  replicas_.emplace(model, std::move(warm));
  expiry_.RingWithin(absl::Minutes(1));
}

bool WarmReplicas::Has(uint64_t model) const {
  const absl::MutexLock lock(&mu_);
  return replicas_.contains(model);
}

std::optional<WarmReplica> WarmReplicas::Take(uint64_t model) {
  const absl::MutexLock lock(&mu_);
  auto found = replicas_.extract(model);
  if (!found) return std::nullopt;
  return std::move(found.mapped());
}

bool WarmReplicas::Clear() {
  std::map<uint64_t, WarmReplica> leaving;
  const absl::MutexLock lock(&mu_);
  leaving.swap(replicas_);
  return !leaving.empty();
}

}  // namespace stepwell::server
