#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "absl/base/call_once.h"
#include "absl/synchronization/mutex.h"
#include "tensor/buffer.h"
#include "tensor/dtype.h"

namespace stepwell::server {

class DeltaBase;

// All of a server's bases, which are a cache: whatever is short of memory has them released.
// Thread-safe.
class DeltaBases {
 public:
  DeltaBases(MemoryBudget& budget, Device& device) : budget_(budget), device_(device) {}

  // `chunks` are the values of one step, in one run. Any of them may be null.
  std::shared_ptr<DeltaBase> Add(std::vector<BufferRef> chunks) ABSL_LOCKS_EXCLUDED(mu_);

  // Releases them all, and returns whether that freed any of the budget.
  bool Release() ABSL_LOCKS_EXCLUDED(mu_);

  // Whether memory is so short that each model should keep only its fewest bases.
  bool crowded() const { return budget_.reserved() > budget_.limit() / 4 * 3; }
  // How many spans have been encoded.
  uint64_t encodings() const { return encodings_; }

 private:
  friend class DeltaBase;

  MemoryBudget& budget_;
  Device& device_;
  std::atomic<uint64_t> encodings_ = 0;
  absl::Mutex mu_;
  std::vector<std::weak_ptr<DeltaBase>> bases_ ABSL_GUARDED_BY(mu_);
};

// The values of one step, which some readers hold, and the deltas from them to later steps. It
// shares the model's chunks, so it costs memory only for those that have changed since. Each delta
// is encoded once, by the first reader that wants it. Thread-safe.
class DeltaBase {
 public:
  // Some consecutive chunks of one tensor, of at most a span as they are sent.
  struct Span {
    size_t first_chunk = 0;
    std::span<const BufferRef> chunks;
    DType held_as = DType::kF32;
    DType sent_as = DType::kF32;
  };

  DeltaBase(DeltaBases& all, std::vector<BufferRef> chunks)
      : all_(all), chunks_(std::move(chunks)) {}

  // Null if the base lacks that chunk. A released base lacks them all.
  BufferRef Chunk(size_t number) const ABSL_LOCKS_EXCLUDED(mu_);
  // Whether `chunks` are its own from number `first` on, which shows that they have not changed.
  bool Has(size_t first, std::span<const BufferRef> chunks) const ABSL_LOCKS_EXCLUDED(mu_);

  // The delta to `span`, which is of the later `step`. Null if that would be no smaller, or there
  // is no memory to spare. Blocks while another thread encodes the same.
  BufferRef DeltaTo(uint64_t step, const Span& span) ABSL_LOCKS_EXCLUDED(mu_);

  void Release() ABSL_LOCKS_EXCLUDED(mu_);

 private:
  struct Encoded {
    absl::once_flag made;
    BufferRef delta;
  };

  BufferRef Encode(const Span& span) const;

  DeltaBases& all_;
  mutable absl::Mutex mu_;
  std::vector<BufferRef> chunks_ ABSL_GUARDED_BY(mu_);
  // By step, and then by the span's first chunk.
  std::map<uint64_t, std::map<size_t, std::shared_ptr<Encoded>>> deltas_ ABSL_GUARDED_BY(mu_);
};

// `chunk` as it is sent: itself, or a conversion in `scratch`.
std::span<const std::byte> AsSent(std::span<const std::byte> chunk, DType held_as, DType sent_as,
                                  std::vector<std::byte>& scratch);

}  // namespace stepwell::server
