// Between optimizer state as the server names it, and as Burn's optimizers record it.

#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "formats/models/contents.h"
#include "formats/models/naming.h"
#include "stepwell/v1/optimizer.pb.h"

namespace stepwell::storage {

// InvalidArgument if any of these optimizers keeps state that Burn would load and then misread.
absl::Status CheckBurnMeansTheSame(const v1::Hyperparameters& hyperparameters);

// Adds `record`, which is all state. InvalidArgument if Burn has no place for some of it.
absl::Status AddBurnState(const FileRecord& record, Contents& contents);

// One slot of one parameter, in a Burn optimizer's record.
struct BurnSlot {
  const FileTensor* tensor;
  std::string slot;
  uint64_t steps;
  std::string optimizer;  // As v1::Tensor has it. Empty if two kinds record their state alike.
};

// The result points into `contents`, whose metadata loses the entries that AddBurnState makes.
// InvalidArgument for the state of an optimizer that the server lacks.
absl::StatusOr<std::vector<BurnSlot>> TakeBurnState(Contents& contents);

}  // namespace stepwell::storage
