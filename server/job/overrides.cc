#include "server/job/overrides.h"

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/partition/adaptor.h"

namespace stepwell::server {
namespace {

using google::protobuf::FieldDescriptor;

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
    return InvalidArgument(OptimizerName(optimizer), " has no option ", Quoted(name), "; it has ",
                           known);
  }
  google::protobuf::Message* rule =
      v1::Optimizer::GetReflection()->MutableMessage(&optimizer, kind);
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

}  // namespace

absl::Status ApplyOverride(const v1::Override& change, v1::Hyperparameters& hyperparameters) {
  auto& groups = *hyperparameters.mutable_groups();
  if (change.params().empty()) {
    for (v1::Group& group : groups) RETURN_IF_ERROR(SetOptions(change, *group.mutable_optimizer()));
    return SetOptions(change, *hyperparameters.mutable_optimizer());
  }

  absl::flat_hash_set<std::string_view> unmoved(change.params().begin(), change.params().end());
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

}  // namespace stepwell::server
