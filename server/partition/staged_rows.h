#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/payload.h"
#include "server/partition/scratch_file.h"
#include "server/partition/workspace.h"
#include "server/tables/row_batch.h"

namespace stepwell::server {

// The rows that one client is sending, a batch for each slice: the part of StagedValues that is for
// tables, and under the same rules.
class StagedRows {
 public:
  // With `gradients` they are a push's, and otherwise rows to write.
  StagedRows(Workspace& workspace, bool gradients)
      : workspace_(workspace), gradients_(gradients), memory_(workspace.budget) {}

  // `table` is at `index` in the list.
  absl::Status Add(uint32_t index, const v1::Tensor& table, const v1::Slice& slice, Payload& data);

  // Not OK if the scratch file failed.
  const absl::Status& kept() const { return kept_; }
  size_t size() const { return batches_.size(); }
  uint64_t bytes() const { return bytes_; }

  // Once only, if all were kept.
  absl::StatusOr<RowBatch> Take(size_t index);

 private:
  struct Staged {
    RowBatch::Shape shape;
    std::optional<RowBatch> batch;  // Unless it is in the scratch file.
    uint64_t file_offset = 0;
  };

  absl::Status CheckSlice(const v1::Tensor& table, const v1::Slice& slice, size_t data_bytes) const;
  absl::Status CheckFloats(const v1::Tensor& table, const RowBatch& batch) const;
  absl::Status Spill(const RowBatch& batch);

  Workspace& workspace_;
  const bool gradients_;
  MemoryBudget::Reservation memory_;
  std::vector<Staged> batches_;
  uint64_t bytes_ = 0;
  std::unique_ptr<ScratchFile> file_;
  uint64_t file_bytes_ = 0;
  absl::Status kept_;
};

}  // namespace stepwell::server
