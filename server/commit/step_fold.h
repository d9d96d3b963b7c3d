#pragma once

#include <span>

#include "absl/status/statusor.h"
#include "server/partition/fold_rows.h"
#include "stepwell/stored/records.pb.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell::server {

// One shard's part of a round, folded.
struct FoldedStep {
  FoldedRound dense;  // Holds all the log entry's chunks, including the rows'.
  FoldedRows rows;
};

// Folds this shard's part of `contributions`. `stepped` must list the step's tables, and gains the
// lists of tensors that the chunks belong to.
absl::StatusOr<FoldedStep> FoldStep(const TensorList& tensors,
                                    std::span<const Contribution> contributions, bool unanimous,
                                    Workspace& workspace, stored::Stepped& stepped);

// The most bytes of row ids that a worker is sent. AddTouched stops once it is past this.
inline constexpr size_t kMostTouchedBytes = size_t{8} << 20;
void AddTouched(const FoldedRows& rows, v1::Update::Touched& touched);

}  // namespace stepwell::server
