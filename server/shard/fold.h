#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "server/shard/staged_values.h"
#include "server/shard/tensor_list.h"
#include "server/shard/workspace.h"

namespace stepwell::server {

struct Contribution {
  StagedValues* values;
  double weight;
  double scale = 1;  // On its gradients, and not on its buffers.
};

// The pushes of one round, made into one.
struct FoldedRound {
  std::vector<uint32_t> tensors;        // Those that anyone sent, rising.
  std::vector<BufferRef> chunks;        // Theirs, in order.
  std::vector<double> sums_of_squares;  // For each of `chunks`; 0 for a buffer's.
};

// Folds `contributions`, in the order given, using up their values. A gradient is the mean over the
// weight of the whole round, a float buffer the mean over those who sent it, and an integer buffer
// the maximum. Fails only if a scratch file cannot be read.
absl::StatusOr<FoldedRound> Fold(const TensorList& tensors,
                                 std::span<const Contribution> contributions, Workspace& workspace);

}  // namespace stepwell::server
