// The optimizers that the server knows.

#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/optim/simple_optimizer.h"
#include "stepwell/v1/optimizer.pb.h"

namespace stepwell::optim {

using OptimizerOr = absl::StatusOr<std::unique_ptr<const SimpleOptimizer>>;

// InvalidArgument, naming the option, its value and its range, if `config` names no optimizer or
// if the learning rate or an option is out of range or not finite as a float32.
OptimizerOr MakeOptimizer(const v1::Optimizer& config);

// The kind of optimizer, as its field in v1::Optimizer is named: "adamw".
std::string OptimizerName(v1::Optimizer::KindCase kind);
inline std::string OptimizerName(const v1::Optimizer& config) {
  return OptimizerName(config.kind_case());
}
// The inverse of OptimizerName. KIND_NOT_SET for any other name.
v1::Optimizer::KindCase OptimizerKind(const std::string& name);

// Checks `options` and makes the optimizer that they configure. Each optimizer's file specializes
// this for its message.
template <class Options>
OptimizerOr FromOptions(const Options& options);

}  // namespace stepwell::optim
