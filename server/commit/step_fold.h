#pragma once

#include <span>

#include "absl/status/statusor.h"
#include "server/partition/fold_rows.h"
#include "stepwell/stored/records.pb.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell::server {

// One shard's part of a round, folded.
struct FoldedStep {
  FoldedRound dense;  // Its chunks are all those of the log entry, the rows' too.
  FoldedRows rows;
};

// Lists in `stepped`, which has its tables, what the chunks are for.
absl::StatusOr<FoldedStep> FoldStep(const TensorList& tensors,
                                    std::span<const Contribution> contributions, bool unanimous,
                                    Workspace& workspace, stored::Stepped& stepped);

// No worker is told of more ids than take this much. Past it, AddTouched stops.
inline constexpr size_t kMostTouchedBytes = size_t{8} << 20;
void AddTouched(const FoldedRows& rows, v1::Update::Touched& touched);

}  // namespace stepwell::server
