#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <set>

#include "absl/synchronization/mutex.h"
#include "tensor/buffer.h"

namespace stepwell {

// Main memory. Full chunks of floats, which are nearly all of a large model, come from pooled
// huge pages, so that a steady step takes no page fault. Other sizes come from the heap.
class CpuDevice final : public Device {
 public:
  // Pooled memory is given up whenever keeping it would hold more than `limit` bytes in all.
  explicit CpuDevice(uint64_t limit = std::numeric_limits<uint64_t>::max()) : limit_(limit) {}
  CpuDevice(const CpuDevice&) = delete;
  CpuDevice& operator=(const CpuDevice&) = delete;
  // Waits for the last buffers, which a closing connection may hold for a moment longer.
  ~CpuDevice() override;

  // Returns to the system the pooled memory that has not been used since the previous call.
  void Trim() ABSL_LOCKS_EXCLUDED(mu_);

  // Bytes in use or pooled.
  uint64_t held_bytes() const ABSL_LOCKS_EXCLUDED(mu_);

 private:
  struct Slab {
    uint8_t used = 0;  // One bit for each of its chunks.
    bool idle = false;
  };

  std::byte* Acquire(size_t bytes) override;
  void Release(std::byte* data, size_t bytes) override;
  void UnmapEmptySlabs(bool only_idle) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const uint64_t limit_;
  mutable absl::Mutex mu_;
  size_t live_buffers_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t held_bytes_ ABSL_GUARDED_BY(mu_) = 0;
  std::map<std::byte*, Slab> slabs_ ABSL_GUARDED_BY(mu_);
  // Slabs with a free chunk. The lowest is filled first, which lets the others drain.
  std::set<std::byte*> vacant_ ABSL_GUARDED_BY(mu_);
};

}  // namespace stepwell
