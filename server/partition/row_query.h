#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/payload.h"
#include "server/partition/dense_partition.h"
#include "server/partition/staged_values.h"
#include "server/tables/row_gather.h"

namespace stepwell::server {

// A batch of rows for each request.
using RowsOr = absl::StatusOr<std::vector<RowBatch>>;

// What a lookup finds: whole `records`, or only the values.
inline v1::Rows::Form FormOfLookUp(bool records) {
  return records ? v1::Rows::FORM_RECORDS : v1::Rows::FORM_VALUES;
}

// A lookup that has been checked against a model, and has memory for its answer.
struct ResolvedQuery {
  // `found` has a batch for each request.
  PinnedTensors Answer(std::span<const RowBatch> found) &&;

  TensorListRef tensors;
  v1::Rows::Form form;
  std::vector<RowRequest> requests;  // They borrow from the RowQuery.
  MemoryBudget::Reservation memory;
};

// The ids of one lookup, as they arrive. Not thread-safe.
class RowQuery {
 public:
  // The ids of every frame after the first are counted in `budget`, which must outlive the query.
  explicit RowQuery(MemoryBudget& budget) : budget_(&budget), memory_(budget) {}

  // Takes in one frame.
  absl::Status Add(const Slices& slices, Payload& data);

  // `request` has its options. One that is `direct` may have only this shard's ids.
  absl::StatusOr<ResolvedQuery> Resolve(TensorListRef tensors, const v1::LookupRequest& request,
                                        Workspace& workspace) const;

 private:
  // Consecutive slices of one table.
  struct Run {
    std::string table;
    bool pooled = false;
    std::vector<int64_t> ids;
    std::vector<uint32_t> ends;
  };

  absl::Status AddSlice(const v1::Slice& slice, Payload& data);

  std::vector<Run> runs_;
  size_t ids_ = 0;
  size_t bags_ = 0;
  const MemoryBudget* budget_;
  MemoryBudget::Reservation memory_;
};

// The position of a table. InvalidArgument if there is none of that name.
absl::StatusOr<uint32_t> FindTable(const TensorList& tensors, const std::string& name);

}  // namespace stepwell::server
