#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/payload.h"
#include "server/partition/scratch_file.h"
#include "server/partition/workspace.h"
#include "server/tables/row_batch.h"

namespace stepwell::server {

// The rows that one client is sending, in batches: the part of StagedValues that is for tables, and
// under the same rules.
class StagedRows {
 public:
  // What is known of a batch without taking it.
  struct Batch {
    uint32_t table = 0;
    uint32_t ids = 0;
    bool pooled = false;      // It is a BagBatch, and not a RowBatch.
    uint32_t forward_to = 0;  // If not 0, the follower whose gradients the lead was sent.
    uint64_t footprint = 0;   // About the memory that it takes to write its rows.
  };

  // If `gradients` is true, the rows are the gradients of a push. Otherwise they are rows to write.
  StagedRows(Workspace& workspace, bool gradients)
      : workspace_(workspace), gradients_(gradients), memory_(workspace.budget) {}

  // `table` is at `index` in the list.
  absl::Status Add(uint32_t index, const v1::Tensor& table, const v1::Slice& slice, Payload& data);
  // Gradients that the lead has checked and forwarded.
  void AddForwarded(const RowBatch& batch);

  // Not OK if the scratch file failed.
  const absl::Status& kept() const { return kept_; }
  size_t size() const { return batches_.size(); }
  std::span<const Batch> batches() const { return batches_; }
  uint64_t bytes() const { return bytes_; }
  uint64_t footprint() const { return footprint_; }

  // Hands over a batch. Each may be taken once, and only if kept() is OK.
  absl::StatusOr<BufferRef> Take(size_t index);

 private:
  struct Place {
    BufferRef buffer;  // Null if it is in the scratch file.
    uint64_t file_offset = 0;
    size_t size = 0;
  };

  absl::Status CheckSlice(const v1::Tensor& table, const v1::Slice& slice, size_t data_bytes) const;
  absl::Status AddBags(uint32_t index, const v1::Tensor& table, const v1::Slice& slice,
                       Payload& data);
  absl::Status AddGradients(const v1::Tensor& table, const RowBatch& batch);
  void Keep(const Batch& batch, BufferRef buffer);
  absl::Status Spill(const Buffer& buffer);

  Workspace& workspace_;
  const bool gradients_;
  MemoryBudget::Reservation memory_;
  std::vector<Batch> batches_;
  std::vector<Place> places_;  // One for each.
  uint64_t bytes_ = 0;
  uint64_t footprint_ = 0;
  std::unique_ptr<ScratchFile> file_;
  uint64_t file_bytes_ = 0;
  absl::Status kept_;
};

// The size of a slice of rows in a frame, or UINT64_MAX if it has no such size.
uint64_t RowSliceBytes(const v1::Slice& slice);

// Reads where the bags of a slice in FORM_BAGS end, and their ids, for which the spans have room.
// InvalidArgument, naming `table`, if the ends are not sound.
absl::Status ReadBags(const std::string& table, const v1::Slice& slice, Payload& data,
                      std::span<uint32_t> ends, std::span<int64_t> ids);

// InvalidArgument unless all of `ids` belong to the shard whose `table` that is.
absl::Status CheckOwnRows(const v1::Tensor& table, std::span<const int64_t> ids);

}  // namespace stepwell::server
