#pragma once

#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/commit/cluster.h"
#include "server/partition/row_query.h"
#include "server/replica/reading.h"

namespace stepwell::server {

// Where a lookup finds its rows: in a live model, or in the records of a checkpoint.
struct RowSource {
  TensorListRef tensors;
  v1::Version version;
  // This server's.
  absl::FunctionRef<RowsOr(std::span<const RowBatch> ids, v1::Rows::Form form)> look_here;
  // Addresses and sends a LookUp request for each follower, and runs `meanwhile`.
  absl::FunctionRef<absl::StatusOr<Cluster::Responses>(std::vector<peer::Request> requests,
                                                       Cluster::Meanwhile meanwhile)>
      ask_followers;
};

// The answer to `query`, from every shard. Blocks.
absl::StatusOr<Reading> LookUpRows(const RowQuery& query, bool records, const RowSource& source,
                                   Context& context);

}  // namespace stepwell::server
