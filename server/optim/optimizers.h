// The optimizers that the server knows.

#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "server/optim/simple_optimizer.h"
#include "stepwell/v1/optimizer.pb.h"

namespace stepwell::optim {

// InvalidArgument, naming the option, its value and its range, if `config` names no optimizer or
// if the learning rate or an option is out of range or not finite as a float32.
absl::StatusOr<std::unique_ptr<const SimpleOptimizer>> MakeOptimizer(const v1::Optimizer& config);

}  // namespace stepwell::optim
