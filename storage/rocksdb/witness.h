#pragma once

#include <rocksdb/env.h>

#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"

namespace stepwell::storage {

// A file that remembers how many writes RocksDB has made durable.
//
// A log that was cut short, deleted, or given a wrong length in its last block looks to RocksDB
// like a write that a crash interrupted, and it opens without the writes from there on. The witness
// tells the two apart. It is never synced, so after a power cut it may be behind, but it is never
// ahead. Thread-safe.
class Witness {
 public:
  // The sequence number last noted in `path`: 0 if the file is missing or damaged.
  static uint64_t Read(rocksdb::Env& env, const std::string& path);

  // Creates the file if need be.
  static absl::StatusOr<std::unique_ptr<Witness>> Open(rocksdb::Env& env, const std::string& path);

  explicit Witness(std::unique_ptr<rocksdb::RandomRWFile> file) : file_(std::move(file)) {}

  // Notes that every write up to `sequence` is durable.
  void Note(uint64_t sequence) ABSL_LOCKS_EXCLUDED(mu_);

 private:
  absl::Mutex mu_;
  const std::unique_ptr<rocksdb::RandomRWFile> file_ ABSL_PT_GUARDED_BY(mu_);
  uint64_t noted_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace stepwell::storage
