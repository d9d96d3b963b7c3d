#include "server/optim/optimizers.h"

#include "base/errors.h"
#include "base/status_macros.h"
#include "server/optim/options.h"

namespace stepwell::optim {

OptimizerOr MakeOptimizer(const v1::Optimizer& config) {
  RETURN_IF_ERROR(CheckOptions("optimizer", {{"lr", config.lr(), kNonNegative}}));
  if (config.has_sgd()) return FromOptions(config.sgd());
  if (config.has_adam()) return FromOptions(config.adam());
  if (config.has_adamw()) return FromOptions(config.adamw());
  if (config.has_adagrad()) return FromOptions(config.adagrad());
  if (config.has_rmsprop()) return FromOptions(config.rmsprop());
  if (config.has_rowwise_adagrad()) return FromOptions(config.rowwise_adagrad());
  if (config.has_ftrl()) return FromOptions(config.ftrl());
  if (config.has_lion()) return FromOptions(config.lion());
  return InvalidArgument(
      "the optimizer has no kind that this server knows; set one, such as adamw");
}

}  // namespace stepwell::optim
