#pragma once

#include "absl/status/statusor.h"
#include "server/partition/tensor_list.h"
#include "server/replica/replica.h"

namespace stepwell::server {

// Checks a client's `changes`, and returns those that would make a difference to `model`. A change
// to a table that the model lacks is InvalidArgument, except that it is ignored if it is a drop or
// comes with an `opening`.
absl::StatusOr<TableChanges> SelectTableChanges(const TableChanges& changes,
                                                const Replica::Summary& model, bool opening);

}  // namespace stepwell::server
