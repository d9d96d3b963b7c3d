#pragma once

#include <rocksdb/env.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "storage/row_store.h"

namespace stepwell::storage {

// Makes row stores, each a column family of one RocksDB that exists only while they do. It is apart
// from the volume's own, so that its flushes and compactions never hold up a commit. Thread-safe.
class RocksRowStores {
 public:
  RocksRowStores(rocksdb::Env& env, std::filesystem::path directory)
      : env_(env), directory_(std::move(directory)) {}

  // Deletes what an earlier process left. Call it once, before all else.
  void Sweep();

  absl::StatusOr<std::unique_ptr<RowStore>> New(uint64_t memory_bytes);

  class Host;

 private:
  rocksdb::Env& env_;
  const std::filesystem::path directory_;

  absl::Mutex mu_;
  std::weak_ptr<Host> host_ ABSL_GUARDED_BY(mu_);
  uint64_t last_number_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace stepwell::storage
