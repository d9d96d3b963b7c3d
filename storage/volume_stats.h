#pragma once

#include <cstdint>

namespace stepwell::storage {

// How a volume's disk and database are doing. What a volume does not have is 0.
struct VolumeStats {
  uint64_t disk_bytes = 0;  // The size of the file system.
  uint64_t table_bytes = 0;
  uint64_t memtable_bytes = 0;
  uint64_t pending_compaction_bytes = 0;
  uint64_t background_errors = 0;
  bool writes_stalled = false;  // Slowed or stopped, until flushes and compactions catch up.
};

}  // namespace stepwell::storage
