#pragma once

#include <cstdint>
#include <istream>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "formats/memory_events.h"

namespace stepwell::formats {

// What could not be read of a memory log.
struct MemoryLogDamage {
  // The last event is incomplete, as it may be after a crash or while the log is being written.
  bool cut_off = false;
  // Lines that were skipped, or the one record at which reading stopped.
  uint64_t places = 0;
  std::string first;  // Where the first of those is, and what is wrong with it.
};

// Calls `visit` with each event of a log in either format, whatever its name. Lines may be UTF-8 or
// UTF-16, with other lines between. `in` may be a pipe. InvalidArgument if it is not a memory log.
absl::StatusOr<MemoryLogDamage> ReadMemoryLog(std::istream& in,
                                              absl::FunctionRef<void(const MemoryEvent&)> visit);

}  // namespace stepwell::formats
