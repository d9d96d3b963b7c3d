#pragma once

#include <cstdint>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/synchronization/mutex.h"
#include "server/shard/limits.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell::server {

// The sessions that have been heard from lately. They wait here, outside the model's lock, so that
// a long step cannot cost a worker its lease. Thread-safe.
class Heartbeats {
 public:
  void Add(const v1::Session& session) {
    const absl::MutexLock lock(&mu_);
    if (heard_.size() < 4 * kMaxWorkers) heard_.emplace(session.generation(), session.id());
  }

  // The ids of those in `generation`. Forgets them all.
  absl::flat_hash_set<uint64_t> Take(uint64_t generation) {
    absl::flat_hash_set<uint64_t> ids;
    const absl::MutexLock lock(&mu_);
    for (const auto& [its_generation, id] : heard_) {
      if (its_generation == generation) ids.insert(id);
    }
    heard_.clear();
    return ids;
  }

 private:
  absl::Mutex mu_;
  absl::flat_hash_set<std::pair<uint64_t, uint64_t>> heard_ ABSL_GUARDED_BY(mu_);
};

}  // namespace stepwell::server
