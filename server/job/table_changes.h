#pragma once

#include "absl/status/statusor.h"
#include "server/partition/tensor_list.h"
#include "server/replica/replica.h"

namespace stepwell::server {

// Those of a client's `changes` that would make a difference to `model`, checked. One for a table
// that the model lacks is InvalidArgument, unless it drops it or they come with an `opening`.
absl::StatusOr<TableChanges> SelectTableChanges(const TableChanges& changes,
                                                const Replica::Summary& model, bool opening);

}  // namespace stepwell::server
