#pragma once

#include <cstddef>
#include <cstdint>
#include <list>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "tensor/memory_budget.h"

namespace stepwell::server {

// Keeps the memory that gRPC holds for streams within a server's limit. gRPC's own quota would do
// that by cancelling them. Thread-safe.
//
// Each stream is counted as overhead, so pushes spill to disk earlier. That is enough unless memory
// is tight, when a few hundred frames would fill it all. Then streams have small windows, get small
// frames, and take turns to receive large ones.
class Traffic {
 public:
  // The right to receive one frame. The constructor blocks until a turn is free. A turn that lasts
  // long stops counting, so a slow or frozen client holds the others up only for a moment.
  class Turn {
   public:
    explicit Turn(Traffic& traffic);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

   private:
    Traffic& traffic_;
    std::list<absl::Time>::iterator lapse_;
  };

  // Configures gRPC for a server with that much memory for tensors. Call it once, before any thread
  // starts.
  static void PrepareGrpc(uint64_t tensor_memory);

  // `budget` must outlive it.
  explicit Traffic(MemoryBudget& budget);

  bool tight() const { return tight_; }
  // How much data to put in a frame.
  size_t frame_bytes() const;
  // The overhead to count against the budget for as long as a stream is open.
  uint64_t stream_bytes() const;
  MemoryBudget& budget() { return budget_; }

 private:
  MemoryBudget& budget_;
  const bool tight_;
  const size_t most_turns_;

  absl::Mutex mu_;
  absl::CondVar turn_ended_;
  // When each turn under way stops counting, in rising order.
  std::list<absl::Time> lapses_ ABSL_GUARDED_BY(mu_);
};

}  // namespace stepwell::server
