#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "server/partition/exact_sum.h"
#include "server/partition/fold.h"
#include "server/tables/row_batch.h"

namespace stepwell::server {

// One shard's rows of one round's pushes, made into one gradient for each.
struct FoldedRows {
  std::map<uint32_t, ExactSum> sums_of_squares;  // By table.
  std::vector<RowBatch> batches;
  // The batches as they were pushed, and each one's share of the mean. They are kept only if they
  // are much smaller than `batches`, and are then logged in their place.
  std::vector<BufferRef> pushed;
  std::vector<float> shares;
  MemoryBudget::Reservation memory;
};

// The tables that the pushes which count have a gradient for, rising.
std::vector<uint32_t> TablesOf(const TensorList& tensors,
                               std::span<const Contribution> contributions);

// As Fold does for tensors. A row's gradients are added in the order of the contributions and then
// as they were sent, so neither they nor their sums of squares depend on the shards.
absl::StatusOr<FoldedRows> FoldRows(const TensorList& tensors,
                                    std::span<const Contribution> contributions,
                                    Workspace& workspace);
// Repeats a fold from the `pushed` batches and `shares` that it returned.
absl::StatusOr<FoldedRows> FoldRows(const TensorList& tensors, std::span<const BufferRef> pushed,
                                    std::span<const float> shares, Workspace& workspace);

}  // namespace stepwell::server
