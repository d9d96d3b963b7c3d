#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "server/partition/fold.h"
#include "server/tables/row_batch.h"

namespace stepwell::server {

// The rows of one round's pushes, made into one gradient for each.
struct FoldedRows {
  std::vector<uint32_t> tables;         // Those that anyone sent, rising.
  std::vector<double> sums_of_squares;  // For each of them.
  std::vector<RowBatch> batches;
  MemoryBudget::Reservation memory;
};

// As Fold does for tensors. Gradients are added in the order of the contributions and then as they
// were sent. It runs on the lead alone, so that neither they nor their norms depend on the shards.
absl::StatusOr<FoldedRows> FoldRows(const TensorList& tensors,
                                    std::span<const Contribution> contributions,
                                    Workspace& workspace);

// Deals rows out to the shards that hold them, keeping their order. Each gets a batch for each.
std::vector<std::vector<RowBatch>> SplitByShard(std::vector<RowBatch> batches, size_t shards,
                                                Device& device);

}  // namespace stepwell::server
