#pragma once

#include <cstdint>
#include <ostream>
#include <string>

#include "formats/memory_ledger.h"

namespace stepwell::formats {

// Writes a memory log in the Trace Event format, the JSON that Perfetto opens: counters of each
// allocator's bytes, a mark for each step and each gap, and a slice for each deferred free.
class MemoryTimeline {
 public:
  explicit MemoryTimeline(std::ostream& out);

  // Events with no time are placed a microsecond apart.
  void Add(const MemoryEvent& event, const MemoryLedger::Effect& effect);
  void Finish();

 private:
  std::ostream& out_;
  int64_t events_ = 0;
  int64_t micros_ = 0;
};

}  // namespace stepwell::formats
