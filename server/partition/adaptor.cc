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
#include "server/partition/state_spec.h"
#include "server/partition/table_spec.h"

namespace stepwell::server {
namespace {

// After a step: marks its `slots` as no longer fresh, and puts the chunk's buffers to rest.
void Settle(const optim::SlotSpecs& slots, Chunk& chunk) {
  for (const optim::SlotSpec& spec : slots) {
    if (optim::Slot* slot = chunk.state.Find(spec.name)) slot->fresh = false;
  }
  chunk.values->device().Rest(*chunk.values);
  for (const optim::Slot& slot : chunk.state.slots) slot.values->device().Rest(*slot.values);
}

}  // namespace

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
    if (rule.by_chunk == nullptr || !rule.by_chunk->steps_tables()) {
      return InvalidArgument(optim::OptimizerName(rule.config), " cannot step ",
                             Describe(tensors[table]),
                             "; give the table an optimizer of its own, such as Adagrad");
    }
    RETURN_IF_ERROR(CheckLayout(tensors[table], rule.config, rule.matrix_slots));
  }
  return adaptor;
}

absl::Status OptimizerAdaptor::AddRule(const v1::Optimizer& config) {
  ASSIGN_OR_RETURN(auto optimizer, optim::MakeOptimizer(config));
  const optim::SimpleOptimizer* const rule = optimizer.get();
  rules_.push_back({std::move(optimizer), dynamic_cast<const optim::ChunkOptimizer*>(rule),
                    dynamic_cast<const optim::WholeTensorOptimizer*>(rule), rule->slots(1),
                    rule->slots(2), config});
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
    if (std::exchange(rule_of_[*tensor], rules_.size() - 1) != 0) {
      return InvalidArgument(
          Describe(tensors[*tensor]), " is named twice in the groups",
          tensors[*tensor].role() == v1::ROLE_TABLE ? ", counting any optimizer of its own" : "");
    }
    RETURN_IF_ERROR(CheckSteps(*tensor, tensors[*tensor]));
    groups_parameters_ |= tensors[*tensor].role() == v1::ROLE_PARAMETER;
  }
  return absl::OkStatus();
}

absl::Status OptimizerAdaptor::CheckSteps(uint32_t tensor, const v1::Tensor& spec) const {
  if (spec.role() != v1::ROLE_PARAMETER) return absl::OkStatus();
  const Rule& rule = RuleFor(tensor);
  if (std::ranges::any_of(rule.matrix_slots, &optim::SlotSpec::per_row)) {
    return InvalidArgument(optim::OptimizerName(rule.config), " steps only tables, and not ",
                           Describe(spec), "; give it to the tables, and the model another");
  }
  if (rule.whole == nullptr) return absl::OkStatus();
  if (!IsUncut(spec)) return NeedsWholeTensor(optim::OptimizerName(rule.config), spec);
  const absl::Status fits = rule.whole->CheckShape(ShapeOf(spec));
  return fits.ok() ? fits : Annotate(fits, Describe(spec), " has shape ", DescribeShape(spec));
}

absl::Status OptimizerAdaptor::CheckState(const TensorList& upload) const {
  // With groups of parameters, one that is in none may never be stepped, or be about to join one.
  if (!groups_parameters_) {
    for (const v1::Tensor& spec : upload.values()) RETURN_IF_ERROR(CheckSteps(UINT32_MAX, spec));
  }
  for (const v1::Tensor& state : upload.state()) {
    const auto uses_slot = [&](const Rule& rule) {
      return std::ranges::count(state.shape().size() < 2 ? rule.vector_slots : rule.matrix_slots,
                                state.slot(), &optim::SlotSpec::name) > 0;
    };
    if (std::ranges::none_of(rules_, uses_slot)) {
      return InvalidArgument("the optimizer has no use for ", Describe(state),
                             "; check the slot's name and the optimizer's options");
    }
  }
  return absl::OkStatus();
}

bool OptimizerAdaptor::IsEquipped(uint32_t tensor, const v1::Tensor& spec, size_t index,
                                  Chunk& chunk) const {
  return std::ranges::all_of(slots(tensor, spec), [&](const optim::SlotSpec& wanted) {
    const optim::Slot* slot = chunk.state.Find(wanted.name);
    return slot != nullptr ? !slot->fresh : SlotElements(spec, wanted.name, index) == 0;
  });
}

void OptimizerAdaptor::Equip(uint32_t tensor, const v1::Tensor& spec, size_t index, Chunk& chunk,
                             const Origin& origin) const {
  Device& device = chunk.values->device();
  for (const optim::SlotSpec& wanted : slots(tensor, spec)) {
    optim::Slot* slot = chunk.state.Find(wanted.name);
    if (slot == nullptr) {
      const size_t bytes = SlotElements(spec, wanted.name, index) * sizeof(float);
      if (bytes == 0) continue;
      chunk.state.slots.push_back({.name = std::string(wanted.name),
                                   .values = device.Allocate(bytes, origin),
                                   .fresh = true});
      slot = &chunk.state.slots.back();
    }
    // A fresh slot may be left over from a refused step with other options, so it is filled again.
    if (slot->fresh) std::ranges::fill(slot->values->as<float>(), wanted.initial_value);
    device.Rest(*slot->values);
  }
}

void OptimizerAdaptor::SetValues(uint32_t tensor, Chunk& chunk, BufferRef values) const {
  for (const optim::SlotSpec& spec : RuleFor(tensor).matrix_slots) {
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
                            std::span<const float> gradient, const optim::Scalars* scalars) const {
  const Rule& rule = RuleFor(tensor);
  chunk.state.steps = count;
  const bool finite = rule.by_chunk->Step(
      {rule.config.lr(), chunk.values->as<float>(), gradient, chunk.state, scalars});
  Settle(rule.matrix_slots, chunk);
  return finite;
}

bool OptimizerAdaptor::StepWhole(uint32_t tensor, const v1::Tensor& spec, uint64_t count,
                                 std::span<Chunk> chunks, optim::WholeTensor::GradientOf gradient,
                                 ComputePool& pool) const {
  if (chunks.empty()) return true;
  const auto for_each = [&](size_t tasks, uint64_t elements, absl::FunctionRef<void(size_t)> work) {
    pool.ForEach(tasks, elements, work);
  };
  optim::WholeTensor operand(ShapeOf(spec), chunks, count, gradient, for_each);
  const bool finite = whole(tensor)->Step(config(tensor).lr(), operand);
  for (Chunk& chunk : chunks) Settle(slots(tensor, spec), chunk);
  return finite;
}

void OptimizerAdaptor::Advance(uint32_t tensor, uint64_t count, optim::Scalars& scalars) const {
  const Rule& rule = RuleFor(tensor);
  if (rule.by_chunk != nullptr) rule.by_chunk->Advance(rule.config.lr(), count, scalars);
}

}  // namespace stepwell::server
