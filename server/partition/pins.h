#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "absl/time/time.h"
#include "tensor/chunks.h"

namespace stepwell::server {

// Who holds an old step.
enum class Holder : uint8_t {
  kClient,  // Has a lease, which can end: the reader then fails with Unavailable.
  kServer,  // Is writing a snapshot or checkpoint, which a step will wait for if it must.
};

// Readers' holds on old steps. A pin is a list of shared chunks, each of which is released once it
// is read. A step that finds a chunk shared copies it first. Not thread-safe, but the pins that it
// gives out may be read on any thread, and may outlive it.
class Pins {
 public:
  // Readers get their chunks on `memory`, wherever the shard keeps them.
  explicit Pins(Device& memory) : memory_(memory) {}
  Pins(const Pins&) = delete;
  Pins& operator=(const Pins&) = delete;
  ~Pins() { RevokeIdleSince(absl::InfiniteFuture()); }

  std::unique_ptr<ChunkSource> Add(std::vector<BufferRef> chunks, Holder holder);

  // Ends the lease of each client that has read nothing since `cutoff`.
  void RevokeIdleSince(absl::Time cutoff);

  // Blocks until the server's own pins have been read or dropped.
  void AwaitServer();

  // From now on every read fails with DataLoss, a snapshot's too. Thread-safe.
  void NoteDamage() { *damaged_ = true; }

 private:
  class Pin;
  class Reader;

  Device& memory_;
  const std::shared_ptr<std::atomic<bool>> damaged_ = std::make_shared<std::atomic<bool>>();
  std::vector<std::shared_ptr<Pin>> pins_;
  size_t sweep_at_ = 0;
};

}  // namespace stepwell::server
