#pragma once

#include <cstdint>
#include <memory>

#include "storage/record_store.h"

namespace rocksdb {
class Env;
}  // namespace rocksdb

namespace stepwell::storage {

struct RocksOptions {
  // For the memtables and caches of all models together. See also RowUse::lent_bytes.
  uint64_t memory_bytes = uint64_t{32} << 20;
  // All file access but removal goes through this, so tests can inject faults. Null for the real
  // disk.
  rocksdb::Env* env = nullptr;
};

// Stores that keep each record as a directory of RocksDB's table files. Their keys are made of
// letters, digits and slashes.
std::unique_ptr<RecordStores> NewRocksStores(const RocksOptions& options = {});

}  // namespace stepwell::storage
