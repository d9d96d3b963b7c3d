#include "server/partition/adaptor.h"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "proto/tensors.h"
#include "server/optim/clipping.h"
#include "server/optim/optimizers.h"
#include "server/optim/schedule.h"
#include "server/partition/table_spec.h"

namespace stepwell::server {

absl::StatusOr<OptimizerAdaptor> OptimizerAdaptor::Create(
    const v1::Hyperparameters& hyperparameters, const TensorList& tensors) {
  RETURN_IF_ERROR(optim::ValidateClip(hyperparameters.clip()));
  if (hyperparameters.has_schedule()) {
    RETURN_IF_ERROR(optim::ValidateSchedule(hyperparameters.schedule()));
  }
  OptimizerAdaptor adaptor;
  RETURN_IF_ERROR(adaptor.AddRule(hyperparameters.optimizer()));
  for (const v1::Group& group : hyperparameters.groups()) {
    RETURN_IF_ERROR(adaptor.AddGroup(group, tensors));
  }
  for (const uint32_t table : tensors.tables()) {
    const Rule& rule = adaptor.RuleFor(table);
    RETURN_IF_ERROR(CheckLayout(tensors[table], rule.config, rule.slots));
  }
  return adaptor;
}

absl::Status OptimizerAdaptor::AddRule(const v1::Optimizer& config) {
  ASSIGN_OR_RETURN(auto optimizer, optim::MakeOptimizer(config));
  optim::SlotSpecs slots = optimizer->slots();
  rules_.push_back({std::move(optimizer), std::move(slots), config});
  return absl::OkStatus();
}

absl::Status OptimizerAdaptor::AddGroup(const v1::Group& group, const TensorList& tensors) {
  if (group.params().empty()) return absl::OkStatus();
  if (const absl::Status status = AddRule(group.optimizer()); !status.ok()) {
    return Annotate(status, "the group of ", Quoted(group.params(0)));
  }
  rule_of_.resize(tensors.size());
  for (const std::string& name : group.params()) {
    const std::optional<uint32_t> tensor = tensors.Find(name);
    if (!tensor || tensors[*tensor].role() == v1::ROLE_BUFFER) {
      return InvalidArgument("a group names ", Quoted(name), ", which is not a parameter of the ",
                             "model; check the name, or add it to the model first");
    }
    const v1::Optimizer& own = rules_.front().config;
    if (tensors[*tensor].role() != v1::ROLE_TABLE &&
        group.optimizer().kind_case() != own.kind_case()) {
      return InvalidArgument("a group has the optimizer ", OptimizerName(group.optimizer()),
                             "; every group with a parameter must use the model's, which is ",
                             OptimizerName(own));
    }
    if (std::exchange(rule_of_[*tensor], rules_.size() - 1) != 0) {
      return InvalidArgument(
          Describe(tensors[*tensor]), " is named twice in the groups",
          tensors[*tensor].role() == v1::ROLE_TABLE ? ", counting any optimizer of its own" : "");
    }
  }
  return absl::OkStatus();
}

absl::Status OptimizerAdaptor::CheckState(const TensorList& upload) const {
  const auto parameter = std::ranges::find(upload.values(), v1::ROLE_PARAMETER, &v1::Tensor::role);
  if (parameter != upload.values().end() &&
      std::ranges::any_of(rules_.front().slots, &optim::SlotSpec::per_row)) {
    return InvalidArgument(OptimizerName(rules_.front().config), " steps only tables, and not ",
                           Describe(*parameter), "; give it to the tables, and the model another");
  }
  for (const v1::Tensor& state : upload.state()) {
    const auto uses_slot = [&](const Rule& rule) {
      return std::ranges::any_of(
          rule.slots, [&](const optim::SlotSpec& spec) { return spec.name == state.slot(); });
    };
    if (std::ranges::none_of(rules_, uses_slot)) {
      return InvalidArgument("the optimizer has no use for ", Describe(state),
                             "; check the slot's name and the optimizer's options");
    }
  }
  return absl::OkStatus();
}

bool OptimizerAdaptor::IsEquipped(uint32_t tensor, Chunk& chunk) const {
  return std::ranges::all_of(slots(tensor), [&](const optim::SlotSpec& spec) {
    const optim::Slot* slot = chunk.state.Find(spec.name);
    return slot != nullptr && !slot->fresh;
  });
}

void OptimizerAdaptor::Equip(uint32_t tensor, Chunk& chunk, const Origin& origin) const {
  const Rule& rule = RuleFor(tensor);
  Device& device = chunk.values->device();
  for (const optim::SlotSpec& spec : rule.slots) {
    optim::Slot* slot = chunk.state.Find(spec.name);
    if (slot == nullptr) {
      chunk.state.slots.push_back({.name = std::string(spec.name),
                                   .values = device.Allocate(chunk.values->size(), origin),
                                   .fresh = true});
      slot = &chunk.state.slots.back();
    }
    // Also for a slot left over from a step that was refused, whose options may have been others.
    if (slot->fresh) std::ranges::fill(slot->values->as<float>(), spec.initial_value);
    device.Rest(*slot->values);
  }
}

void OptimizerAdaptor::SetValues(uint32_t tensor, Chunk& chunk, BufferRef values) const {
  for (const optim::SlotSpec& spec : slots(tensor)) {
    const optim::Slot* slot = spec.implies_value ? chunk.state.Find(spec.name) : nullptr;
    if (slot == nullptr) continue;
    const std::span<float> state = slot->values->as<float>();
    const std::span<const float> before = chunk.values->as<float>();
    const std::span<const float> after = values->as<float>();
    for (size_t i = 0; i < state.size(); ++i) {
      if (after[i] != before[i]) state[i] = spec.initial_value;
    }
    slot->values->device().Rest(*slot->values);
    values->device().Rest(*values);
  }
  chunk.values = std::move(values);
}

bool OptimizerAdaptor::Step(uint32_t tensor, uint64_t count, Chunk& chunk,
                            std::span<const float> gradient) const {
  const Rule& rule = RuleFor(tensor);
  chunk.state.steps = count;
  const bool finite =
      rule.optimizer->Step(rule.config.lr(), chunk.values->as<float>(), gradient, chunk.state);
  for (const optim::SlotSpec& spec : rule.slots) chunk.state.Find(spec.name)->fresh = false;
  Device& device = chunk.values->device();
  device.Rest(*chunk.values);
  for (const optim::Slot& slot : chunk.state.slots) slot.values->device().Rest(*slot.values);
  return finite;
}

std::string OptimizerName(const v1::Optimizer& config) {
  const auto* field = v1::Optimizer::descriptor()->FindFieldByNumber(config.kind_case());
  return field == nullptr ? "none" : std::string(field->name());
}

}  // namespace stepwell::server
