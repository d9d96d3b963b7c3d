#include "server/commit/step_fold.h"

#include <algorithm>

#include "base/errors.h"
#include "base/status_macros.h"
#include "proto/tensors.h"

namespace stepwell::server {

absl::StatusOr<FoldedStep> FoldStep(const TensorList& tensors,
                                    std::span<const Contribution> contributions, bool unanimous,
                                    Workspace& workspace, stored::Stepped& stepped) {
  FoldedStep folded;
  ASSIGN_OR_RETURN(folded.rows, FoldRows(tensors, contributions, workspace));
  for (const auto& [table, sum] : folded.rows.sums_of_squares) {
    if (std::ranges::binary_search(stepped.tables(), table)) continue;
    return InvalidArgument("rows of ", Describe(tensors[table]), " were sent to this shard, and ",
                           "none to the lead; send the lead an empty slice");
  }
  ASSIGN_OR_RETURN(folded.dense, Fold(tensors, contributions, workspace, unanimous));
  stepped.mutable_tensors()->Add(folded.dense.tensors.begin(), folded.dense.tensors.end());
  stepped.mutable_set()->Add(folded.dense.set.begin(), folded.dense.set.end());
  stepped.mutable_row_shares()->Add(folded.rows.shares.begin(), folded.rows.shares.end());
  std::vector<BufferRef>& chunks = folded.dense.chunks;
  chunks.insert(chunks.end(), folded.rows.pushed.begin(), folded.rows.pushed.end());
  if (!folded.rows.pushed.empty()) return folded;
  for (const RowBatch& batch : folded.rows.batches) chunks.push_back(batch.buffer());
  return folded;
}

void AddTouched(const FoldedRows& rows, v1::Update::Touched& touched) {
  size_t bytes = 0;
  for (const RowBatch& batch : rows.batches) {
    if (bytes > kMostTouchedBytes) return;
    v1::Update::Touched::Ids& ids = *touched.add_tables();
    ids.set_table(batch.shape().table);
    ids.set_ids(batch.ids().data(), batch.ids().size_bytes());
    bytes += batch.ids().size_bytes();
  }
}

}  // namespace stepwell::server
