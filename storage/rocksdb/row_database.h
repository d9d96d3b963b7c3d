#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "storage/rocksdb/contents.h"
#include "storage/rocksdb/engine.h"

namespace stepwell::storage {

// A model's working copy of its rows: a RocksDB with no write-ahead log, in a temporary directory
// under `parent`. An empty one has no files until its first write.
class RocksRows final : public RowDatabase, public std::enable_shared_from_this<RocksRows> {
 public:
  RocksRows(RocksEngine& engine, RocksDisk::Path parent, const RowUse& use);
  ~RocksRows() override;

  // Starts from the rows of the record in `directory`, by linking its files. It must be the first
  // call.
  absl::Status Restore(const RocksDisk::Path& directory);
  // Flushes, links the table files into `directory`, and returns the catalog that goes with them.
  absl::StatusOr<std::string> Checkpoint(const RocksDisk::Path& directory);
  absl::Status Verify();

  std::unique_ptr<RowStore> Store(uint32_t number) override;
  uint64_t file_bytes() const override;
  void SetUse(const RowUse& use) override;
  absl::Status Discard(uint32_t number) override;
  absl::Status Compact() override;

 private:
  class Rows;
  class Frozen;
  class Failures;

  absl::Status Open(RocksDisk::Scratch directory, bool create) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // The database, which it creates if need be, and resumes if a flush or compaction has failed.
  absl::StatusOr<rocksdb::DB*> Writable();
  absl::Status Flush();
  absl::Status AwaitBackgroundWork() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status Resume() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status Ingest(const std::vector<std::string>& paths);

  RocksEngine& engine_;
  const RocksDisk::Path parent_;
  const std::shared_ptr<Failures> failures_;
  // Writes to the memtable hold this shared, and an ingestion holds it exclusively.
  absl::Mutex ingest_mu_ ABSL_ACQUIRED_BEFORE(mu_);
  absl::Mutex mu_;
  RowUse use_ ABSL_GUARDED_BY(mu_);
  RocksDisk::Scratch directory_ ABSL_GUARDED_BY(mu_);
  std::unique_ptr<rocksdb::DB> owned_ ABSL_GUARDED_BY(mu_);
  std::atomic<rocksdb::DB*> db_ = nullptr;  // `owned_`, for readers that do not lock.
};

}  // namespace stepwell::storage
