#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/tables/row_capture.h"
#include "server/tables/table.h"
#include "tensor/chunks.h"

namespace stepwell::server {

// These three are by the position of a table.
using RowCounts = google::protobuf::Map<uint32_t, uint64_t>;
using OldestRows = google::protobuf::Map<uint32_t, stored::TableState>;
using Cutoffs = google::protobuf::Map<uint32_t, v1::Table::Cutoff>;

// One shard's part of all the tables of a model, with their database. Errors name the table.
//
// One thread at a time is its writer. A change is prepared, which may fail or block and which no
// reader can tell, and then applied. Readers run beside all of that, and beside each other.
class TableSet {
 public:
  // New options for a table.
  struct Alteration {
    uint32_t table = 0;
    const v1::Tensor* spec = nullptr;  // Null drops it.
    bool moved = false;                // As for Table::PlanOptions.
  };

  // Starts with no tables. `records` must outlive it and its captures.
  TableSet(RowSpace& space, storage::RecordStore& records) : space_(space), records_(records) {}

  // The tables of a record, only for reading, with no cache. They outlast the record. Blocks.
  static absl::StatusOr<std::unique_ptr<TableSet>> OpenRecord(RowSpace& space,
                                                              storage::RecordStore& records,
                                                              const std::string& key,
                                                              const stored::Manifest& manifest);

  // For the writer.

  // Takes the tables of a record, before any other call. Blocks. Until EndRecovery, a table that
  // does not fit in `room` of memory goes to disk, so that the model opens.
  absl::Status Open(const std::string& key, const stored::Manifest& manifest, uint64_t room);
  void EndRecovery() { recovery_room_.reset(); }
  // An empty table, which is at `index` in the model's list. The model is at step `now`.
  void Add(uint32_t index, const v1::Tensor& spec, uint64_t now, uint64_t earliest_since);
  void Clear();

  // Each replaces any change that is prepared. The model is at step `now`.
  absl::Status PrepareStep(std::span<const RowBatch> gradients, uint64_t now);
  absl::Status PrepareWrite(std::span<const RowBatch> rows, uint64_t now, bool initial = false);
  absl::Status PrepareAlterations(std::span<const Alteration> alterations, uint64_t now);

  // How many rows the tables that have a bound would have here after that change.
  RowCounts PlannedRows() const;
  // By how many rows each of those tables would exceed its bound, given the rows that it has
  // `elsewhere`.
  RowCounts Excess(const RowCounts& elsewhere) const;
  // Adds to `oldest` the counts by age of each table's oldest rows here: at least as many as `rows`
  // says, or all that there are.
  void CountOldest(const RowCounts& rows, OldestRows& oldest) const;
  // The cutoffs that evict the `excess`, given the result of CountOldest from every other shard.
  absl::StatusOr<Cutoffs> ChooseCutoffs(const RowCounts& excess,
                                        std::span<const OldestRows* const> elsewhere) const;

  // Applies the change that is prepared, if any. Returns false if a new value is not finite.
  [[nodiscard]] bool Apply(RowStepper stepper, const Cutoffs& cutoffs);
  // Calls Table::Settle on every table, which ends any change that is prepared.
  void Settle();

  // The rows as they are now, for a record. No change may be prepared, and the capture before must
  // have been saved or dropped. If it is to `purge`, no file keeps an old row. Does no I/O.
  std::unique_ptr<RowCapture> Capture(bool purge = false);
  // About the disk that the next capture needs. For a set in memory, that is now and then all its
  // rows, in place of a compaction.
  uint64_t unsaved_bytes() const;
  // Brings what `spec` says of the table at `index` up to date.
  void UpdateSpec(uint32_t index, v1::Tensor& spec) const;

  // `chunks`, followed by every row as it is now, for a client. It may be read on any thread, and
  // outlive the set, though that ends its lease.
  std::unique_ptr<ChunkSource> PinAfter(std::unique_ptr<ChunkSource> chunks);
  // The same for a scan of the table at `index`.
  absl::StatusOr<std::unique_ptr<ChunkSource>> PinScan(uint32_t index,
                                                       const v1::PullRequest::Scan& scan);
  void RevokePinsIdleSince(absl::Time cutoff);

  // Brings rows that are about to be looked up into the caches, since a step is likely to want them
  // next. It settles the set. Blocks, and returns whether it has dealt with them all.
  bool Warm(std::span<const RowRequest> requests);
  // Empties the caches as far as the disk allows, and returns whether that freed any memory. It
  // settles the set. Blocks.
  bool GiveWay();

  // Whether no table is on disk.
  bool in_memory() const;
  uint64_t memory_bytes() const { return Sum(&RowMap::memory_bytes); }
  // In the model's order.
  std::vector<v1::TableStatus> Status() const;

  // For readers, who hold this shared. The writer holds it only for moments, and never across I/O.
  absl::Mutex& readers() const ABSL_LOCK_RETURNED(readers_) { return readers_; }

  struct LookUpOptions {
    v1::Rows::Form form = v1::Rows::FORM_VALUES;
    bool before = false;      // As for Table::View,
    int64_t since = kNoStep;  // as is this.
    bool counted = true;      // As for RowMap::Locate.
  };
  // Whether it has the rows for these as they were before the change that has not been settled.
  bool CanShowBefore(std::span<const RowRequest> requests) const;
  bool HasCacheFor(std::span<const RowRequest> requests) const;
  // A batch of rows for each request. May block on disk.
  absl::StatusOr<std::vector<RowBatch>> LookUp(std::span<const RowRequest> requests,
                                               const LookUpOptions& options) const;
  // Unlike the rest, this takes the lock itself.
  void CountLookUp(std::span<const RowRequest> requests, absl::Duration elapsed) const;

 private:
  Table& Insert(uint32_t index, const v1::Tensor& spec, uint64_t now, uint64_t earliest_since);
  // Opens the rows of record `key`, or none for an empty key, and gives each table its part.
  absl::Status OpenDatabase(const std::string& key);
  // Opens an empty database if there are tables and none is open. Otherwise it tells the database
  // whether any table is now on disk.
  void EnsureDatabase();
  storage::RowUse Use();
  bool ShouldRewrite() const;
  uint64_t Sum(uint64_t (RowMap::*figure)() const) const;
  absl::Status EmptyCaches();
  // Begins a change that has `batches`, and runs `plan`. If that finds no memory, it makes some.
  absl::Status Prepare(std::span<const RowBatch> batches, uint64_t now, uint64_t next,
                       absl::FunctionRef<absl::Status()> plan);
  absl::Status MoveLargestToDisk();
  absl::Status OnTable(uint32_t index, absl::FunctionRef<absl::Status(Table&)> act);
  const Table* Find(uint32_t index) const;

  RowSpace& space_;
  storage::RecordStore& records_;
  bool read_only_ = false;
  std::optional<uint64_t> recovery_room_;
  std::shared_ptr<const MemoryBudget::Reservation> lent_;  // To the database.
  std::shared_ptr<storage::RowDatabase> database_;
  bool paged_ = false;  // What the database was last told.
  bool prepared_ = false;
  std::vector<uint32_t> dropping_;   // The tables that the prepared change drops.
  std::vector<uint32_t> dropped_;    // Those that the latest change dropped. Readers may see them.
  std::vector<uint32_t> discarded_;  // The stores of the tables that were dropped earlier.

  mutable absl::Mutex readers_;
  std::map<uint32_t, Table> tables_;  // It changes only under `readers_`.
};

}  // namespace stepwell::server
