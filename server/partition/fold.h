#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/partition/staged_values.h"
#include "server/partition/tensor_list.h"
#include "server/partition/workspace.h"

namespace stepwell::server {

// One push of a round.
struct Contribution {
  StagedValues* values;  // Null if it has none.
  double weight;
  double scale = 1;       // Multiplies its gradients, but not its buffers.
  bool counts = true;     // Whether its gradients go into the mean.
  bool complete = false;  // As in v1::Push.
};

// The pushes of one round, made into one.
struct FoldedRound {
  std::vector<uint32_t> tensors;        // Those with a gradient or a merged value, rising.
  std::vector<uint32_t> set;            // Those with a new value, rising.
  std::vector<BufferRef> chunks;        // Of `tensors`, perhaps sparse, and then of `set`.
  std::vector<double> sums_of_squares;  // For each chunk of `tensors`; 0 for a buffer's.
};

// Folds `contributions`, in the order given, using up their values. A gradient is the mean over the
// weight of all that count, a float buffer the mean over those who sent it, an integer buffer the
// maximum, and a value that is set the first one. If the round is to be `unanimous`, it fails
// unless they set parameters alike. Otherwise it fails only if a scratch file cannot be read.
absl::StatusOr<FoldedRound> Fold(const TensorList& tensors,
                                 std::span<const Contribution> contributions, Workspace& workspace,
                                 bool unanimous = false);

// The refusal of a round whose workers set the parameter `name` to different values.
absl::Status ValuesDiffer(const std::string& name);

}  // namespace stepwell::server
