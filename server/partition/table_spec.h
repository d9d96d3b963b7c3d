// What a client may say of a table, and what the server adds to that.

#pragma once

#include <span>

#include "absl/status/status.h"
#include "server/optim/simple_optimizer.h"
#include "stepwell/v1/optimizer.pb.h"
#include "stepwell/v1/tensor.pb.h"

namespace stepwell::server {

// Each failure is InvalidArgument, and names the table.

absl::Status CheckTable(const v1::Tensor& table);

// Checks that a client's description of a table, whose shape matches, asks for no option that `own`
// lacks.
absl::Status CheckSameOptions(const v1::Tensor& own, const v1::Tensor& declared);

// Gives each table that has no optimizer yet the kind and the slots of its own in
// `hyperparameters`.
absl::Status LayOutTables(std::span<v1::Tensor> tensors,
                          const v1::Hyperparameters& hyperparameters);

// Checks that `optimizer`, which needs `slots`, can step the rows of `table`. A table that is not
// laid out yet passes.
absl::Status CheckLayout(const v1::Tensor& table, const v1::Optimizer& optimizer,
                         const optim::SlotSpecs& slots);

}  // namespace stepwell::server
