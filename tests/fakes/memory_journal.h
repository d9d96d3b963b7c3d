#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "storage/journal.h"

namespace stepwell::storage {

// Keeps copies of its entries on the heap, for as long as it lives.
class MemoryJournal final : public Journal {
 public:
  absl::Status Append(uint64_t model, uint64_t position, const stored::JournalEntry& entry,
                      std::span<const BufferRef> chunks) override;
  absl::Status Replay(uint64_t model, uint64_t after, Device& device, Visitor visit) override;
  void Cut(uint64_t /*model*/) override {}
  absl::Status Truncate(uint64_t model, uint64_t through) override;
  absl::StatusOr<std::vector<uint64_t>> Models() override;

 private:
  struct Contents;
  // By position.
  using Log = std::map<uint64_t, std::shared_ptr<const Contents>>;

  Log EntriesAfter(uint64_t model, uint64_t after) ABSL_LOCKS_EXCLUDED(mu_);

  absl::Mutex mu_;
  // By model. None is empty.
  std::map<uint64_t, Log> logs_ ABSL_GUARDED_BY(mu_);
};

}  // namespace stepwell::storage
