#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>

#include "absl/synchronization/mutex.h"
#include "server/replica/replica.h"
#include "server/rounds/coordinator.h"

namespace stepwell::server {

// A replica that has followed a log, and has yet to open it for writing.
struct WarmReplica {
  std::unique_ptr<Replica> replica;
  Coordinator coordinator;  // Kept up on a lead alone.
};

// The replicas that a standby had in memory when it was promoted. Recovery starts from one of these
// if it can, and so loads and replays nothing. Those that nobody asks for go after a minute.
// Thread-safe.
class WarmReplicas {
 public:
  explicit WarmReplicas(Scheduler& scheduler);

  void Put(uint64_t model, WarmReplica warm);
  bool Has(uint64_t model) const;
  std::optional<WarmReplica> Take(uint64_t model);
  // Frees them all, and returns whether there were any.
  bool Clear();

 private:
  mutable absl::Mutex mu_;
  std::map<uint64_t, WarmReplica> replicas_ ABSL_GUARDED_BY(mu_);
  Alarm expiry_;
};

}  // namespace stepwell::server
