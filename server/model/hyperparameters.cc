#include "server/model/hyperparameters.h"

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "proto/tensors.h"
#include "server/optim/schedule.h"
#include "server/shard/adaptor.h"

namespace stepwell::server {
namespace {

absl::Status CheckSameRates(const v1::Hyperparameters& pushed, const v1::Hyperparameters& own,
                            const TensorList& tensors) {
  ASSIGN_OR_RETURN(const auto theirs, OptimizerAdaptor::Create(pushed, tensors));
  ASSIGN_OR_RETURN(const auto ours, OptimizerAdaptor::Create(own, tensors));
  for (uint32_t index = 0; index < tensors.size(); ++index) {
    if (tensors[index].role() == v1::ROLE_BUFFER || theirs.lr(index) == ours.lr(index)) continue;
    return InvalidArgument("the push gives ", Describe(tensors[index]), " the rate ",
                           theirs.lr(index), ", but the model's schedule sets it, from ",
                           ours.lr(index), "; leave the rate out, or open it without a schedule");
  }
  return absl::OkStatus();
}

using Names = absl::flat_hash_set<std::string_view>;

// Adds to `proposed` the groups in `own` of the tables and the `unnamed` that it does not name.
void Inherit(v1::Hyperparameters& proposed, const v1::Hyperparameters& own,
             const TensorList& tensors, Names unnamed) {
  for (const uint32_t table : tensors.tables()) unnamed.insert(tensors[table].name());
  if (unnamed.empty()) return;
  for (const v1::Group& group : proposed.groups()) {
    for (const std::string& name : group.params()) unnamed.erase(name);
  }
  for (const v1::Group& group : own.groups()) {
    v1::Group inherited;
    for (const std::string& name : group.params()) {
      if (unnamed.contains(name)) inherited.add_params(name);
    }
    if (inherited.params().empty()) continue;
    *inherited.mutable_optimizer() = group.optimizer();
    *proposed.add_groups() = std::move(inherited);
  }
}

Names NamesOf(const TensorList& tensors) {
  Names names;
  for (const v1::Tensor& tensor : tensors.values()) names.insert(tensor.name());
  return names;
}

}  // namespace

void InheritGroups(v1::Hyperparameters& proposed, const v1::Hyperparameters& own,
                   const TensorList& tensors, const TensorList& declared) {
  Names unknown;
  if (proposed.has_schedule() && !proposed.groups().empty() && declared.size() > 0) {
    unknown = NamesOf(tensors);
    for (const v1::Tensor& tensor : declared.values()) unknown.erase(tensor.name());
  }
  Inherit(proposed, own, tensors, std::move(unknown));
}

absl::Status CheckHyperparameters(const v1::Hyperparameters& proposed,
                                  const v1::Hyperparameters& own, const TensorList& tensors) {
  if (proposed.optimizer().kind_case() != own.optimizer().kind_case()) {
    return InvalidArgument("the model's optimizer is ", OptimizerName(own.optimizer()), ", not ",
                           OptimizerName(proposed.optimizer()),
                           "; keep to that kind, or use a new model name");
  }
  return OptimizerAdaptor::Create(proposed, tensors).status();
}

absl::Status SettleHyperparameters(v1::Push& push, const v1::Hyperparameters& own,
                                   const TensorList& tensors) {
  if (!push.has_hyperparameters()) {
    *push.mutable_hyperparameters() = own;
    return absl::OkStatus();
  }
  v1::Hyperparameters& pushed = *push.mutable_hyperparameters();
  pushed.clear_schedule();
  const bool partial = own.has_schedule() && !pushed.groups().empty();
  Inherit(pushed, own, tensors, partial ? NamesOf(tensors) : Names());
  RETURN_IF_ERROR(CheckHyperparameters(pushed, own, tensors));
  if (!own.has_schedule()) return absl::OkStatus();
  *pushed.mutable_schedule() = own.schedule();
  return CheckSameRates(pushed, own, tensors);
}

void ResolveSchedule(stored::Stepped& stepped) {
  if (!stepped.hyperparameters().has_schedule()) return;
  v1::Hyperparameters& used = *stepped.mutable_hyperparameters();
  const double factor = optim::ScheduleFactor(used.schedule(), stepped.outcome().step() - 1);
  const auto scale = [&](v1::Optimizer& optimizer) { optimizer.set_lr(factor * optimizer.lr()); };
  scale(*used.mutable_optimizer());
  for (v1::Group& group : *used.mutable_groups()) scale(*group.mutable_optimizer());
  used.clear_schedule();
  stepped.mutable_outcome()->set_lr_scale(factor);
}

bool GroupsCoverAll(const v1::Hyperparameters& hyperparameters, const TensorList& tensors) {
  int64_t grouped = 0;
  for (const v1::Group& group : hyperparameters.groups()) grouped += group.params_size();
  const auto stepped = [](const v1::Tensor& tensor) { return tensor.role() != v1::ROLE_BUFFER; };
  return grouped > 0 && grouped == std::ranges::count_if(tensors.values(), stepped);
}

}  // namespace stepwell::server
