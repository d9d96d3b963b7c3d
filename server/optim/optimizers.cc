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
  if (config.has_adadelta()) return FromOptions(config.adadelta());
  if (config.has_adamax()) return FromOptions(config.adamax());
  if (config.has_radam()) return FromOptions(config.radam());
  if (config.has_nadam()) return FromOptions(config.nadam());
  if (config.has_asgd()) return FromOptions(config.asgd());
  if (config.has_rprop()) return FromOptions(config.rprop());
  if (config.has_adan()) return FromOptions(config.adan());
  if (config.has_lamb()) return FromOptions(config.lamb());
  if (config.has_adafactor()) return FromOptions(config.adafactor());
  if (config.has_muon()) return FromOptions(config.muon());
  return InvalidArgument(
      "the optimizer has no kind that this server knows; set one, such as adamw");
}

std::string OptimizerName(v1::Optimizer::KindCase kind) {
  const auto* field = v1::Optimizer::descriptor()->FindFieldByNumber(kind);
  return field == nullptr ? "none" : std::string(field->name());
}

v1::Optimizer::KindCase OptimizerKind(const std::string& name) {
  const auto* field = v1::Optimizer::descriptor()->FindFieldByName(name);
  if (field == nullptr || field->containing_oneof() == nullptr) return v1::Optimizer::KIND_NOT_SET;
  return static_cast<v1::Optimizer::KindCase>(field->number());
}

}  // namespace stepwell::optim
