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

// One shard's part of all the tables of a model. Errors name the table. Not thread-safe.
class TableSet {
 public:
  // The rows of one change, ready for it until the next call that holds or looks up any.
  using Plan = std::vector<Table::Held>;
  enum class Purpose : uint8_t { kStep, kWrite };

  explicit TableSet(RowSpace& space) : space_(space) {}

  bool empty() const { return tables_.empty(); }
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

  // Writes a batch from a record, whose rows are not here yet. May block.
  absl::Status Load(const RowBatch& batch);

  // A batch of rows in `form` for each batch of ids. May block.
  absl::StatusOr<std::vector<RowBatch>> LookUp(std::span<const RowBatch> ids, v1::Rows::Form form);

  // `chunks`, followed by every row as it is now. It may be read on any thread, and outlive the
  // set.
  std::unique_ptr<ChunkSource> PinAfter(std::unique_ptr<ChunkSource> chunks, Holder holder);
  void RevokePinsIdleSince(absl::Time cutoff);

  // Empties the caches as far as the disk allows, and returns whether that freed any memory. It
  // ends any plan. Blocks.
  bool GiveWay();

  // As in Table, for them all.
  uint64_t bytes() const;
  uint64_t memory_bytes() const;
  // In the model's order, with their figures alone.
  std::vector<v1::TableStatus> Status() const;

 private:
  struct Entry {
    std::string description;
    std::unique_ptr<Table> table;
  };

  absl::Status EmptyCaches();
  absl::StatusOr<Plan> Hold(std::span<const RowBatch> batches, Purpose purpose);
  // Runs `attempt`. If it finds no memory, runs it again without the caches and the expired rows.
  absl::Status Insisting(absl::FunctionRef<absl::Status()> attempt);
  // Calls `act` on the table that `batch` is for.
  absl::Status OnTable(const RowBatch& batch, absl::FunctionRef<absl::Status(Table&)> act);
  Table& TableOf(const Table::Held& held) const {
    return *tables_.at(held.batch.shape().table).table;
  }

  RowSpace& space_;
  std::map<uint32_t, Entry> tables_;
  int64_t now_ = 0;
};

}  // namespace stepwell::server
