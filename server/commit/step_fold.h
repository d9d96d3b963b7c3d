#pragma once

#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "server/partition/fold.h"
#include "stepwell/stored/records.pb.h"

namespace stepwell::server {

// Folds one shard's part of a round into the chunks of its log entry, which end with that shard's
// `rows`, and lists in `stepped` the tensors that they are for.
inline absl::StatusOr<FoldedRound> FoldStep(const TensorList& tensors,
                                            std::span<const Contribution> contributions,
                                            std::vector<BufferRef> rows, bool unanimous,
                                            Workspace& workspace, stored::Stepped& stepped) {
  absl::StatusOr<FoldedRound> folded = Fold(tensors, contributions, workspace, unanimous);
  if (!folded.ok()) return folded;
  stepped.mutable_tensors()->Add(folded->tensors.begin(), folded->tensors.end());
  stepped.mutable_set()->Add(folded->set.begin(), folded->set.end());
  folded->chunks.insert(folded->chunks.end(), rows.begin(), rows.end());
  return folded;
}

}  // namespace stepwell::server
