#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/tables/table.h"
#include "tensor/chunks.h"

namespace stepwell::server {

// A model's rows at one step, on their way into a record. It may be saved or dropped on any thread,
// and may outlive its TableSet. Until then, a step that must evict a changed row waits.
class RowCapture {
 public:
  // `replaced` is a database to close, which is I/O, and may be null.
  RowCapture(storage::RecordStore& records, std::shared_ptr<storage::RowDatabase> database,
             std::shared_ptr<storage::RowDatabase> replaced,
             std::vector<std::shared_ptr<RowChanges>> changes);
  RowCapture(const RowCapture&) = delete;
  RowCapture& operator=(const RowCapture&) = delete;
  ~RowCapture() { Finish(/*saved=*/false); }

  // About the disk that Save needs.
  uint64_t bytes() const { return bytes_; }

  // Makes the rows part of the record that is next written under `key`, and fills in the manifest's
  // row_counts. Call it once. After a failure, or without it, the next capture has these changes.
  absl::Status Save(const std::string& key, stored::Manifest& manifest);

 private:
  void Finish(bool saved);

  storage::RecordStore& records_;
  std::shared_ptr<storage::RowDatabase> database_;
  std::shared_ptr<storage::RowDatabase> replaced_;
  std::vector<std::shared_ptr<RowChanges>> changes_;
  uint64_t bytes_ = 0;
};

// One shard's part of all the tables of a model. Errors name the table. Not thread-safe.
class TableSet {
 public:
  // The rows of one change, ready for it until the next call that prepares, captures or, unless
  // the set is in_memory(), looks up any.
  using Plan = std::vector<Table::Held>;
  enum class Purpose : uint8_t { kStep, kWrite };

  // Starts with no rows. `records` must outlive it and its captures.
  TableSet(RowSpace& space, storage::RecordStore& records) : space_(space), records_(records) {}

  // The tables of a record, only for reading, in bounded memory. They outlast the record. Blocks.
  static absl::StatusOr<std::unique_ptr<TableSet>> OpenRecord(RowSpace& space,
                                                              storage::RecordStore& records,
                                                              const std::string& key,
                                                              const stored::Manifest& manifest);

  bool empty() const { return tables_.empty(); }
  // Whether no table is on disk. LookUp then never blocks, and shows the rows as they were before
  // any plan, which it leaves valid.
  bool in_memory() const;
  // An empty table, which is at `index` in the model's list.
  void Add(uint32_t index, const v1::Tensor& spec);
  // Follows the model's step.
  void SetStep(uint64_t step) { now_ = static_cast<int64_t>(step); }

  // The half of a change that can fail, and that changes no row. May block.
  absl::StatusOr<Plan> Prepare(std::span<const BufferRef> batches, Purpose purpose);

  // The other half. A step is Admit, and then Step for each part of the plan, on any thread.
  void Admit(Plan& plan);
  [[nodiscard]] bool Step(const Table::Held& held, Table::Stepper stepper) const;
  void Write(const Plan& plan);

  // Takes the rows of a record. Call it at most once, right after Add and SetStep. Blocks.
  absl::Status Open(const std::string& key, const stored::Manifest& manifest);
  // The rows as they are now, for a record. No plan may be outstanding, and the capture before must
  // have been saved or dropped. Does no I/O.
  std::unique_ptr<RowCapture> Capture();
  // About the disk that the next capture needs. For a set in memory, that is now and then all its
  // rows, in place of a compaction.
  uint64_t unsaved_bytes() const;

  // A batch of rows in `form` for each batch of ids. May block.
  absl::StatusOr<std::vector<RowBatch>> LookUp(std::span<const RowBatch> ids, v1::Rows::Form form);

  // `chunks`, followed by every row as it is now, for a client. It may be read on any thread, and
  // outlive the set, though that ends its lease.
  std::unique_ptr<ChunkSource> PinAfter(std::unique_ptr<ChunkSource> chunks);
  void RevokePinsIdleSince(absl::Time cutoff);

  // Empties the caches as far as the disk allows, and returns whether that freed any memory. It
  // ends any plan. Blocks.
  bool GiveWay();

  uint64_t memory_bytes() const { return Sum(&RowMap::memory_bytes); }
  // In the model's order, with their figures alone.
  std::vector<v1::TableStatus> Status() const;

 private:
  // Opens the rows of record `key`, or none for an empty key, and gives each table its part.
  absl::Status OpenDatabase(const std::string& key);
  // At first use, when it is known which tables there are.
  void EnsureDatabase();
  bool ShouldRewrite() const;
  uint64_t Sum(uint64_t (RowMap::*figure)() const) const;
  absl::Status EmptyCaches();
  absl::StatusOr<Plan> MakePlan(std::span<const RowBatch> batches, Purpose purpose);
  // Runs `attempt`. If it finds no memory, runs it again without the caches and the expired rows.
  absl::Status RetryWithMoreRoom(absl::FunctionRef<absl::Status()> attempt);
  // Calls `act` on the table that `batch` is for.
  absl::Status OnTable(const RowBatch& batch, absl::FunctionRef<absl::Status(Table&)> act);

  RowSpace& space_;
  storage::RecordStore& records_;
  bool read_only_ = false;
  std::shared_ptr<const MemoryBudget::Reservation> lent_;  // To the database.
  std::shared_ptr<storage::RowDatabase> database_;
  std::map<uint32_t, Table> tables_;
  std::vector<RowMap*> maps_;  // Those of all the tables.
  int64_t now_ = 0;
};

// `chunks`, followed by every live row of a record, as from PinAfter but with no lease. Blocks.
absl::StatusOr<std::unique_ptr<ChunkSource>> ReadRecordRows(RowSpace& space,
                                                            storage::RecordStore& records,
                                                            const std::string& key,
                                                            const stored::Manifest& manifest,
                                                            std::unique_ptr<ChunkSource> chunks);

}  // namespace stepwell::server
