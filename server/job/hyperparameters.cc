#include "server/job/hyperparameters.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "proto/tensors.h"
#include "server/optim/optimizers.h"
#include "server/optim/schedule.h"
#include "server/partition/adaptor.h"
#include "server/replica/header_change.h"

namespace stepwell::server {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::Reflection;

absl::Status CheckSameRates(const v1::Hyperparameters& pushed, const v1::Hyperparameters& own,
                            const TensorList& tensors) {
  ASSIGN_OR_RETURN(const auto theirs, OptimizerAdaptor::Create(pushed, tensors));
  ASSIGN_OR_RETURN(const auto ours, OptimizerAdaptor::Create(own, tensors));
  for (uint32_t index = 0; index < tensors.size(); ++index) {
    if (tensors[index].role() == v1::ROLE_BUFFER ||
        theirs.config(index).lr() == ours.config(index).lr())
      continue;
    return InvalidArgument("the push gives ", Describe(tensors[index]), " the rate ",
                           theirs.config(index).lr(), ", but the model's schedule sets it, from ",
                           ours.config(index).lr(),
                           "; leave the rate out, or open it with its schedule removed");
  }
  return absl::OkStatus();
}

using Names = absl::flat_hash_set<std::string_view>;

// For each table and each of `unnamed` that `proposed` puts in no group, copies its group from
// `own`.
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

// Sets each field of `options` that equals the one in `old_base` to the one in `base`. All three
// have the same type: an Optimizer, or the options of one kind of optimizer.
void Rebase(Message& options, const Message& old_base, const Message& base) {
  const Reflection& reflection = *options.GetReflection();
  for (int index = 0; index < options.GetDescriptor()->field_count(); ++index) {
    const FieldDescriptor* const field = options.GetDescriptor()->field(index);
    const auto follow = [&](auto get, auto set) {
      if ((reflection.*get)(options, field) != (reflection.*get)(old_base, field)) return;
      (reflection.*set)(&options, field, (reflection.*get)(base, field));
    };
    if (field->cpp_type() == FieldDescriptor::CPPTYPE_DOUBLE) {
      follow(&Reflection::GetDouble, &Reflection::SetDouble);
    } else if (field->cpp_type() == FieldDescriptor::CPPTYPE_BOOL) {
      follow(&Reflection::GetBool, &Reflection::SetBool);
    } else if (reflection.HasField(options, field)) {
      Rebase(*reflection.MutableMessage(&options, field), reflection.GetMessage(old_base, field),
             reflection.GetMessage(base, field));
    }
  }
}

Names NamesOf(const TensorList& tensors) {
  Names names;
  for (const v1::Tensor& tensor : tensors.values()) names.insert(tensor.name());
  return names;
}

absl::Status SetOption(const std::string& name, double value, v1::Optimizer& optimizer) {
  if (name == "lr") {
    optimizer.set_lr(value);
    return absl::OkStatus();
  }
  const FieldDescriptor* kind =
      v1::Optimizer::descriptor()->FindFieldByNumber(optimizer.kind_case());
  if (kind == nullptr) return InvalidArgument("an optimizer has no kind; choose one");
  const FieldDescriptor* field = kind->message_type()->FindFieldByName(name);
  if (field == nullptr) {
    std::string known = "lr";
    for (int index = 0; index < kind->message_type()->field_count(); ++index) {
      absl::StrAppend(&known, ", ", kind->message_type()->field(index)->name());
    }
    return InvalidArgument(optim::OptimizerName(optimizer), " has no option ", Quoted(name),
                           "; it has ", known);
  }
  Message* rule = v1::Optimizer::GetReflection()->MutableMessage(&optimizer, kind);
  if (field->type() == FieldDescriptor::TYPE_BOOL) {
    rule->GetReflection()->SetBool(rule, field, value != 0);
  } else {
    rule->GetReflection()->SetDouble(rule, field, value);
  }
  return absl::OkStatus();
}

absl::Status SetOptions(const v1::Override& change, v1::Optimizer& optimizer) {
  if (change.has_optimizer()) optimizer = change.optimizer();
  for (const auto& [name, value] : change.options()) {
    RETURN_IF_ERROR(SetOption(name, value, optimizer));
  }
  return absl::OkStatus();
}

// Changes `hyperparameters` as `change` says. Each parameter keeps the options that `change` leaves
// out, so one group may become several. InvalidArgument for an option that an optimizer does not
// have.
absl::Status ApplyOverride(const v1::Override& change, v1::Hyperparameters& hyperparameters) {
  auto& groups = *hyperparameters.mutable_groups();
  if (change.params().empty()) {
    for (v1::Group& group : groups) RETURN_IF_ERROR(SetOptions(change, *group.mutable_optimizer()));
    return SetOptions(change, *hyperparameters.mutable_optimizer());
  }

  Names unmoved(change.params().begin(), change.params().end());
  std::vector<v1::Group> moved;
  for (v1::Group& group : groups) {
    v1::Group leaving;
    for (std::string& name : std::exchange(*group.mutable_params(), {})) {
      (unmoved.erase(name) > 0 ? leaving : group).add_params(std::move(name));
    }
    if (leaving.params().empty()) continue;
    *leaving.mutable_optimizer() = group.optimizer();
    moved.push_back(std::move(leaving));
  }
  if (!unmoved.empty()) {
    v1::Group& ungrouped = moved.emplace_back();
    *ungrouped.mutable_optimizer() = hyperparameters.optimizer();
    for (const std::string& name : change.params()) {
      if (unmoved.erase(name) > 0) ungrouped.add_params(name);
    }
  }
  const auto empty = [](const v1::Group& group) { return group.params().empty(); };
  groups.erase(std::remove_if(groups.begin(), groups.end(), empty), groups.end());
  for (v1::Group& group : moved) {
    RETURN_IF_ERROR(SetOptions(change, *group.mutable_optimizer()));
    *groups.Add() = std::move(group);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::Hyperparameters> FirstHyperparameters(v1::Hyperparameters proposed,
                                                         const TensorList& tensors) {
  if (proposed.has_optimizer()) return proposed;
  Names grouped;
  for (const v1::Group& group : proposed.groups()) {
    grouped.insert(group.params().begin(), group.params().end());
  }
  for (const v1::Tensor& tensor : tensors.values()) {
    if (tensor.role() == v1::ROLE_BUFFER || grouped.contains(tensor.name())) continue;
    return InvalidArgument(Quoted(tensor.name()), " has no optimizer; give the model one");
  }
  *proposed.mutable_optimizer() = proposed.groups(0).optimizer();
  return proposed;
}

v1::Hyperparameters MergeHyperparameters(v1::Hyperparameters proposed, v1::Hyperparameters own,
                                         bool remove_groups, const TensorList& tensors,
                                         const TensorList& declared) {
  const auto has_parameters = [&](const v1::Group& group) {
    return std::ranges::any_of(group.params(), [&](const std::string& name) {
      const std::optional<uint32_t> index = tensors.Find(name);
      return !index || tensors[*index].role() != v1::ROLE_TABLE;
    });
  };
  const bool regroups = remove_groups || (proposed.has_optimizer() &&
                                          std::ranges::any_of(proposed.groups(), has_parameters));
  if (!proposed.has_optimizer()) *proposed.mutable_optimizer() = own.optimizer();
  if (!proposed.has_clip() && own.has_clip()) *proposed.mutable_clip() = own.clip();
  if (!proposed.has_schedule() && own.has_schedule()) *proposed.mutable_schedule() = own.schedule();

  Names kept;  // Those that keep their groups, unless `proposed` names them.
  if (!regroups) {
    kept = NamesOf(tensors);
    for (v1::Group& group : *own.mutable_groups()) {
      if (has_parameters(group) && group.optimizer().kind_case() == own.optimizer().kind_case()) {
        Rebase(*group.mutable_optimizer(), own.optimizer(), proposed.optimizer());
      }
    }
  } else if (proposed.has_schedule() && !proposed.groups().empty() && declared.size() > 0) {
    kept = NamesOf(tensors);
    for (const v1::Tensor& tensor : declared.values()) kept.erase(tensor.name());
  }
  Inherit(proposed, own, tensors, std::move(kept));
  return proposed;
}

absl::Status CheckHyperparameters(const v1::Hyperparameters& proposed,
                                  const v1::Hyperparameters& own, const TensorList& tensors) {
  if (proposed.optimizer().kind_case() != own.optimizer().kind_case()) {
    return InvalidArgument("the model's optimizer is ", optim::OptimizerName(own.optimizer()),
                           ", not ", optim::OptimizerName(proposed.optimizer()),
                           "; keep to that kind, or use a new model name");
  }
  return OptimizerAdaptor::Create(proposed, tensors).status();
}

absl::Status SettleHyperparameters(v1::Push& push, const v1::Hyperparameters& own,
                                   const TensorList& tensors) {
  const bool has_own = push.has_hyperparameters();
  v1::Hyperparameters& pushed = *push.mutable_hyperparameters();
  if (!has_own) pushed = own;
  if (!has_own && push.overrides().empty()) return absl::OkStatus();
  pushed.clear_schedule();
  for (const v1::Tensor& tensor : tensors.values()) {  // The worker may not have heard of a drop.
    const std::string& dropped = tensor.former_name();
    if (!dropped.empty() && !tensors.Find(dropped)) RemoveFromGroups(pushed, dropped);
  }
  const bool partial = own.has_schedule() && !pushed.groups().empty();
  Inherit(pushed, own, tensors, partial ? NamesOf(tensors) : Names());
  for (const v1::Override& change : std::exchange(*push.mutable_overrides(), {})) {
    if (own.has_schedule() && change.params().empty() && change.options().count("lr") > 0) {
      return InvalidArgument("the model has a schedule, which sets the rates; leave out lr");
    }
    RETURN_IF_ERROR(ApplyOverride(change, pushed));
  }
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
