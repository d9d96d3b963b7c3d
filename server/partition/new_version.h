#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "server/partition/dense_partition.h"
#include "stepwell/stored/records.pb.h"

namespace stepwell::server {

// The next version of a published model, made beside the one that readers still see.
struct NewVersion {
  TensorListRef list;
  std::vector<BufferRef> values;  // All its chunks. Those that have not changed are the old ones.
};

// Reserves the memory for the version that a log entry and its `chunks` describe, and applies the
// deltas among those to copies of `dense`'s values. InvalidArgument if a delta is malformed, or
// with REASON_WRONG_BASE if it was made from other values.
absl::StatusOr<NewVersion> MakeVersion(const stored::Published& entry,
                                       std::span<const BufferRef> chunks, DensePartition& dense,
                                       Workspace& workspace);

// ResourceExhausted unless a shard could hold a version of this `footprint` beside the next. One
// that fitted only once could never be replaced.
absl::Status CheckVersionFits(uint64_t footprint, const MemoryBudget& budget);

// Whether two published tensors have the same size of element and the same shape, so that one can
// be sent as a delta from the other.
bool HaveSameLayout(const v1::Tensor& a, const v1::Tensor& b);

}  // namespace stepwell::server
