#pragma once

#include <rocksdb/db.h>

#include <map>
#include <memory>

#include "absl/synchronization/mutex.h"
#include "storage/record_store.h"
#include "storage/rocksdb/disk.h"
#include "storage/rocksdb/rocks_stores.h"

namespace stepwell::storage {

// RocksDB's options, and the memory that all of a volume's databases share. Thread-safe.
class RocksEngine {
 public:
  explicit RocksEngine(const RocksOptions& options);

  rocksdb::Options ForItems() const;
  rocksdb::Options ForRows(const RowUse& use) const;

  // Between Join and Leave, a database counts in Stats, and its loan may raise the bound on memory.
  void Join(rocksdb::DB& db, uint64_t lent_bytes);
  void Leave(rocksdb::DB& db);
  // Changes the loan of a database that has joined, and those of its options that can change while
  // it is open. Failures are ignored.
  void Retune(rocksdb::DB& db, const RowUse& use);
  VolumeStats Stats() const;
  bool MemtablesAreFull() const { return memtables_->memory_usage() > memtables_->buffer_size(); }

  RocksDisk disk;

 private:
  void Resize() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const uint64_t memory_bytes_;
  const std::shared_ptr<rocksdb::Cache> cache_;
  const std::shared_ptr<rocksdb::WriteBufferManager> memtables_;
  mutable absl::Mutex mu_;
  std::map<rocksdb::DB*, uint64_t> loans_ ABSL_GUARDED_BY(mu_);
};

}  // namespace stepwell::storage
