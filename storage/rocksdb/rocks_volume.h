#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>

#include "absl/status/statusor.h"
#include "storage/volume.h"

namespace rocksdb {
class Env;
}  // namespace rocksdb

namespace stepwell::storage {

struct RocksOptions {
  // For RocksDB's memtables and caches together.
  uint64_t memory_bytes = uint64_t{32} << 20;
  // All file access goes through this, which lets tests inject faults. Null for the real disk.
  rocksdb::Env* env = nullptr;
};

// Opens the volume in `directory`, creating it if there is none, and locks it against other
// processes. Fails with a one-line message if it is locked, damaged or in a newer format.
absl::StatusOr<std::unique_ptr<Volume>> OpenRocksVolume(const std::filesystem::path& directory,
                                                        const RocksOptions& options = {});

}  // namespace stepwell::storage
