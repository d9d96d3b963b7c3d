#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "storage/recorder.h"
#include "storage/rocksdb/database.h"
#include "storage/rocksdb/folder.h"

namespace stepwell::storage {

// Each record has a number, and its items are one table file whose keys begin with that number. The
// file is built in `incoming` and moved into RocksDB, where it overlaps no other. So it is written
// once, never compacted, and deleted whole. A row with the number and the manifest commits it.
class RocksRecorder final : public Recorder {
 public:
  RocksRecorder(Database& database, Folder incoming)
      : database_(database), incoming_(std::move(incoming)) {}

  // Deletes the items of records that were never committed, or were removed just before a crash.
  // Call it once, before all else.
  absl::Status Recover();

  absl::StatusOr<std::vector<std::string>> List(const std::string& prefix) override;
  absl::Status Remove(const std::string& key) override;

 private:
  class Writer;
  class Reader;

  std::string format() const override { return "rocksdb"; }
  absl::StatusOr<std::unique_ptr<ItemWriter>> SaveItems(const std::string& key) override;
  absl::StatusOr<std::unique_ptr<ItemReader>> LoadItems(const std::string& key) override;

  // Points `key` at the items of record `number`, and frees those that it pointed at before.
  absl::Status Publish(const std::string& key, uint64_t number, const stored::Manifest& manifest)
      ABSL_LOCKS_EXCLUDED(mu_);
  absl::StatusOr<uint64_t> NumberOf(const std::string& key) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void FreeItems(uint64_t number);

  Database& database_;
  const Folder incoming_;
  std::atomic<uint64_t> last_number_ = 0;
  // Held from reading a row until its items are pinned or freed.
  absl::Mutex mu_;
};

}  // namespace stepwell::storage
