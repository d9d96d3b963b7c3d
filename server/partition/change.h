#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "server/partition/dense_partition.h"
#include "server/partition/new_version.h"
#include "server/tables/table_set.h"
#include "stepwell/stored/records.pb.h"

namespace stepwell::server {

// What a log entry does to a replica's partitions. Prepare comes before the commit: it can fail,
// and changes nothing that a reader could see. Apply comes after the commit, and cannot fail. The
// same code serves a live change and a replay.
class Change {
 public:
  // New parameters are promised `slots` slots of optimizer state. `entry` must outlive the change.
  // A step's `rows` may be given as they were folded, which saves doing that again.
  Change(const stored::LogEntry& entry, std::vector<BufferRef> chunks, size_t slots,
         std::vector<RowBatch> rows = {})
      : entry_(entry), chunks_(std::move(chunks)), slots_(slots), rows_(std::move(rows)) {}

  std::span<const BufferRef> chunks() const { return chunks_; }

  // Call both, in this order. If a reader pins the dense partition afterwards, prepare that
  // partition again; the repeat cannot fail.
  absl::Status Prepare(DensePartition& dense, Workspace& workspace);
  absl::Status Prepare(TableSet& tables, Workspace& workspace);

  // The model is at `step` afterwards. Returns false if a new value is not finite.
  [[nodiscard]] bool Apply(DensePartition& dense, TableSet& tables, const Cutoffs& cutoffs,
                           uint64_t step);

 private:
  absl::Status PrepareStep(DensePartition& dense, Workspace& workspace);
  absl::Status PrepareAlterations(TableSet& tables) const;
  absl::Status ReadRows(Workspace& workspace);

  const stored::LogEntry& entry_;
  std::vector<BufferRef> chunks_;
  const size_t slots_;
  std::vector<RowBatch> rows_;
  MemoryBudget::Reservation rows_memory_;
  std::optional<MemoryBudget::Overhead> set_values_;
  TensorListRef tensors_;  // The model's tensors before the change.
  std::optional<OptimizerAdaptor> adaptor_;
  size_t dense_chunks_ = 0;  // How many of `chunks_` are of dense tensors. The rest are rows.
  TensorListRef upload_;
  TensorListRef amended_;
  std::optional<NewVersion> version_;
};

}  // namespace stepwell::server
