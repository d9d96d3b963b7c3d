#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "proto/payload.h"
#include "server/partition/dense_partition.h"
#include "server/partition/staged_values.h"
#include "server/tables/row_batch.h"

namespace stepwell::server {

// A batch of rows for each batch of ids.
using RowsOr = absl::StatusOr<std::vector<RowBatch>>;

using RowsByShard = std::vector<std::vector<RowBatch>>;

// What a lookup finds: whole `records`, or only the values.
inline v1::Rows::Form FormOfLookUp(bool records) {
  return records ? v1::Rows::FORM_RECORDS : v1::Rows::FORM_VALUES;
}

// The ids of one lookup, and how its answer is put together from the shards'. Not thread-safe.
class RowQuery {
 public:
  // Asks each shard for its own ids.
  using Ask = absl::FunctionRef<absl::StatusOr<RowsByShard>(const RowsByShard& ids)>;

  // The ids of every frame after the first are counted in `budget`, which must outlive the query.
  explicit RowQuery(MemoryBudget& budget) : budget_(&budget), memory_(budget) {}

  // Takes in one frame.
  absl::Status Add(const Slices& slices, Payload& data);

  // The rows in `form`, in the order of the ids, ready to be sent. `ask` may be called several
  // times.
  absl::StatusOr<PinnedTensors> Answer(TensorListRef tensors, v1::Rows::Form form, size_t shards,
                                       Workspace& workspace, Ask ask) const;

 private:
  std::vector<std::pair<std::string, std::vector<int64_t>>> runs_;  // Of ids, by table.
  size_t ids_ = 0;
  const MemoryBudget* budget_;
  MemoryBudget::Reservation memory_;
};

}  // namespace stepwell::server
