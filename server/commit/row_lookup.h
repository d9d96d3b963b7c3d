#pragma once

#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/commit/cluster.h"
#include "server/partition/row_query.h"

namespace stepwell::server {

// Where a lookup through the lead finds its rows: in a live model, or in a checkpoint's records.
struct RowSource {
  // Looks up this server's rows.
  absl::FunctionRef<RowsOr(std::span<const RowRequest> requests)> look_here;
  // Addresses and sends a LookUp request for each follower, and runs `meanwhile`.
  absl::FunctionRef<absl::StatusOr<Cluster::Responses>(std::vector<peer::Request> requests,
                                                       Cluster::Meanwhile meanwhile)>
      ask_followers;
};

// The rows for `query`, from every shard. Blocks.
RowsOr LookUpRows(const ResolvedQuery& query, const RowSource& source, Context& context);

// One request for each batch of `ids`. The requests point into the batches.
std::vector<RowRequest> RequestsFor(std::span<const RowBatch> ids);

}  // namespace stepwell::server
