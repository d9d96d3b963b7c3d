#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "storage/journal.h"
#include "storage/rocksdb/database.h"
#include "storage/rocksdb/folder.h"
#include "storage/rocksdb/journal_index.h"

namespace stepwell::storage {

// Commits each entry as one row. Small chunks ride in the row; large ones are synced to a segment
// first.
class RocksJournal final : public Journal {
 public:
  RocksJournal(Database& database, Folder segments)
      : database_(database), segments_(std::move(segments)) {}

  // Finds the entries, and deletes segments that none refers to. Call it once, before all else.
  absl::Status Recover();

  absl::Status Append(uint64_t model, uint64_t position, const stored::JournalEntry& entry,
                      std::span<const BufferRef> chunks) override;
  absl::Status Replay(uint64_t model, uint64_t after, Device& device, Visitor visit) override;
  void Cut(uint64_t model) override { index_.Seal(model); }
  absl::Status Truncate(uint64_t model, uint64_t through) override;
  absl::StatusOr<std::vector<uint64_t>> Models() override { return index_.Models(); }

 private:
  Database& database_;
  const Folder segments_;
  JournalIndex index_;
  // Held throughout a truncation, and never by an append.
  absl::Mutex truncation_mu_;
};

}  // namespace stepwell::storage
