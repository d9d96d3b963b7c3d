#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "formats/memory_events.h"

namespace stepwell::formats {

// The buffers that one operation or kernel allocated.
struct MemoryShare {
  std::string maker;
  uint64_t buffers = 0;
  uint64_t bytes = 0;
};

// One allocator's memory. Each list of shares has the largest first.
struct AllocatorSummary {
  std::string name;
  uint64_t allocations = 0;
  uint64_t allocated_bytes = 0;

  uint64_t peak_bytes = 0;
  int64_t peak_micros = 0;  // Since the first event.
  std::string peak_maker;   // Of the allocation that reached the peak.
  std::string peak_step;    // The handle of its step, or else of the latest one to begin.
  std::vector<MemoryShare> at_peak;

  uint64_t live_buffers = 0;
  uint64_t live_bytes = 0;
  std::vector<MemoryShare> live;

  uint64_t deferred = 0;
  uint64_t deferred_pending = 0;  // Deferred frees that have not ended.
  uint64_t deferred_peak_bytes = 0;
  int64_t deferred_micros = 0;  // From first event to second, summed over the buffers.
  int64_t longest_deferred_micros = 0;
};

struct MemorySummary {
  uint64_t events = 0;
  uint64_t steps = 0;
  uint64_t dropped = 0;
  uint64_t untracked = 0;        // Allocations with no id, which no free can be joined to.
  uint64_t unmatched_frees = 0;  // Whose allocation is not in the log.
  uint64_t reused_ids = 0;       // Allocations that took the id of a live one, and replaced it.
  bool timed = false;            // Whether any event has a time.
  int64_t micros = 0;            // From the first event to the last.
  std::vector<AllocatorSummary> allocators;
};

// Joins frees to their allocations, in memory that grows with the live buffers and the steps.
class MemoryLedger {
 public:
  struct Level {
    uint64_t bytes = 0;  // Deferred ones too.
    uint64_t deferred_bytes = 0;
  };

  // What an event did.
  struct Effect {
    int64_t micros = 0;                      // Since the first event. It never falls.
    const std::string* allocator = nullptr;  // Whose level changed, if any.
    Level level;
    // If a deferred free has ended: when it began, and what it held.
    std::optional<int64_t> deferred_since;
    uint64_t freed_bytes = 0;
  };

  Effect Add(const MemoryEvent& event);
  MemorySummary Summarize() const;

 private:
  struct Allocation {
    std::string maker;
    uint64_t bytes = 0;
    uint64_t address = 0;
    uint64_t serial = 0;  // The number of its event.
    std::optional<int64_t> deferred_since;
  };

  struct Account {
    AllocatorSummary totals;
    Level level;
    uint64_t peak_serial = 0;
    absl::flat_hash_map<int64_t, Allocation> live;
    std::vector<Allocation> freed_since_peak;  // Only those that were live at the peak.
  };

  Effect Allocate(const std::string& allocator, int64_t id, int64_t step, Allocation allocation);
  Effect Free(const std::string& allocator, int64_t id, bool deferred);
  Effect AllocateTensor(const tensorflow::TensorDescription& tensor, int64_t step,
                        const std::string& maker);
  Effect NoteOutput(const tensorflow::MemoryLogTensorOutput& output);

  MemorySummary totals_;
  int64_t start_micros_ = 0;
  std::map<std::string, Account> accounts_;
  absl::flat_hash_map<int64_t, std::string> handles_;
  int64_t latest_step_ = 0;
};

}  // namespace stepwell::formats
