// How a shard takes a step and lets it be read. shard_install.cc has how it grows.

#include "server/shard/shard.h"

#include <algorithm>
#include <atomic>
#include <numeric>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/check.h"
#include "base/copy.h"
#include "base/status_macros.h"
#include "proto/tensors.h"
#include "server/optim/gradient_kernels.h"

namespace stepwell::server {
namespace {

// Whether anyone else holds `buffer`. If not, their reads of it are over: taking and dropping a
// reference synchronizes with the last holder's release, which use_count() alone does not.
bool IsShared(const BufferRef& buffer) { return BufferRef(buffer).use_count() > 2; }

// `position` is that of the gradient's tensor or table among the step's.
void Clip(std::span<float> gradient, const stored::Stepped& step, int position) {
  const v1::Clip& clip = step.hyperparameters().clip();
  if (clip.has_value()) optim::Clamp(gradient, static_cast<float>(clip.value()));
  if (!step.clip_scales().empty() && step.clip_scales(position) != 1) {
    optim::Scale(gradient, step.clip_scales(position));
  }
}

}  // namespace

Shard::Shard(Workspace& workspace, absl::Duration pin_lease, std::string name)
    : workspace_(workspace),
      pin_lease_(pin_lease),
      name_(std::move(name)),
      memory_(workspace.budget),
      tables_(workspace.rows),
      pins_(workspace.device) {}

Shard::~Shard() {
  pins_.RevokeIdleSince(absl::InfiniteFuture());
  for (size_t index = 0; index < tensors_.size(); ++index) {
    const Origin origin{.operation = "unload", .tensor = (*list_)[index].name()};
    for (const Chunk& chunk : tensors_[index].chunks) {
      RetireIfPinned(chunk.values, origin);
      for (const optim::Slot& slot : chunk.state.slots) RetireIfPinned(slot.values, origin);
    }
  }
}

void Shard::BeginStep(uint64_t number, size_t tensors) {
  MemoryObserver* observer = workspace_.device.observer();
  if (observer == nullptr) {
    step_id_ = kUnknownStep;
  } else if (step_id_ == kUnknownStep || open_step_ != number) {
    step_id_ =
        observer->BeginStep(absl::StrCat(name_, ": step ", number, ", ", tensors, " tensors"));
    open_step_ = number;
  }
}

void Shard::LogOutputs(uint32_t index, std::string_view operation) const {
  MemoryObserver* observer = workspace_.device.observer();
  if (observer == nullptr) return;
  const v1::Tensor& spec = (*list_)[index];
  const Origin origin{step_id_, operation, spec.name(), FromProto(spec.dtype())};
  // The values come first, and then each slot, so that every buffer has an index of its own.
  int output = 0;
  for (const Chunk& chunk : tensors_[index].chunks)
    observer->Output(*chunk.values, origin, output++);
  for (const std::string& name : tensors_[index].slots) {
    for (const Chunk& chunk : tensors_[index].chunks) {
      const auto slot = std::ranges::find(chunk.state.slots, name, &optim::Slot::name);
      observer->Output(*slot->values, origin, output++);
    }
  }
}

void Shard::RetireIfPinned(const BufferRef& buffer, const Origin& origin) {
  if (buffer->allocation_id() != 0 && IsShared(buffer)) buffer->Retire({}, origin);
}

absl::Status Shard::PrepareStep(std::span<const uint32_t> tensors, const OptimizerAdaptor& adaptor,
                                std::span<const uint32_t> set) {
  const absl::Time cutoff = absl::Now() - pin_lease_;
  pins_.RevokeIdleSince(cutoff);
  tables_.RevokePinsIdleSince(cutoff);

  std::set<uint32_t> overwritten(set.begin(), set.end());
  for (const std::vector<uint32_t>& sharers : list_->sharers()) {
    overwritten.insert(sharers.begin(), sharers.end());
  }

  // In a steady step nothing is pinned and no state is missing, so this finds nothing to do.
  struct Unready {
    uint32_t index;
    Chunk* chunk;
    bool needs_state;
  };
  std::vector<Unready> unready;
  uint64_t elements = 0;
  const auto inspect = [&](uint32_t index, bool needs_state) {
    for (Chunk& chunk : tensors_[index].chunks) {
      const auto shared = [](const optim::Slot& slot) { return IsShared(slot.values); };
      if (IsShared(chunk.values) || std::ranges::any_of(chunk.state.slots, shared) ||
          (needs_state && !adaptor.IsEquipped(index, chunk))) {
        unready.push_back({index, &chunk, needs_state});
        elements += chunk.values->as<float>().size();
      }
    }
  };
  for (const uint32_t index : tensors) {
    const bool parameter = (*list_)[index].role() == v1::ROLE_PARAMETER;
    if (parameter) RETURN_IF_ERROR(ReserveSlots(index, adaptor.slots(index)));
    inspect(index, parameter);
    overwritten.erase(index);
  }
  for (const uint32_t index : overwritten) inspect(index, /*needs_state=*/false);

  const auto ready_all = [&](bool within_budget) {
    std::atomic<bool> ready = true;
    workspace_.pool.ForEach(unready.size(), elements, [&](size_t i) {
      const auto [index, chunk, needs_state] = unready[i];
      if (!Unshare(index, *chunk, within_budget)) ready = false;
      if (needs_state) {
        adaptor.Equip(index, *chunk, {step_id_, "optimizer-state", (*list_)[index].name()});
      }
    });
    return ready.load();
  };
  if (ready_all(/*within_budget=*/true)) return absl::OkStatus();
  pins_.RevokeIdleSince(absl::InfiniteFuture());
  if (ready_all(/*within_budget=*/true)) return absl::OkStatus();
  pins_.AwaitServer();
  // What is still shared is in the middle of a write: a frame or so for each reader.
  ready_all(/*within_budget=*/false);
  return absl::OkStatus();
}

absl::Status Shard::ReserveSlots(uint32_t index, const optim::SlotSpecs& needed) {
  Tensor& tensor = tensors_[index];
  if (tensor.chunks.empty()) return absl::OkStatus();
  optim::State& state = tensor.chunks.front().state;
  const size_t missing = std::ranges::count_if(
      needed, [&](const optim::SlotSpec& spec) { return state.Find(spec.name) == nullptr; });
  if (const size_t slots = state.slots.size() + missing; slots > tensor.reserved_slots) {
    const uint64_t extra = (slots - tensor.reserved_slots) * ByteCount((*list_)[index]);
    const bool on_disk = IsOnDisk((*list_)[index]);
    if (!on_disk) RETURN_IF_ERROR(ReserveAtLeast(footprint_ + extra));
    (on_disk ? disk_bytes_ : footprint_) += extra;
    tensor.reserved_slots = slots;
  }
  return absl::OkStatus();
}

void Shard::NoteSlots(uint32_t index, const optim::SlotSpecs& used) {
  std::vector<std::string>& slots = tensors_[index].slots;
  for (const optim::SlotSpec& spec : used) {
    if (std::ranges::find(slots, spec.name) == slots.end()) slots.emplace_back(spec.name);
  }
}

bool Shard::Unshare(uint32_t index, Chunk& chunk, bool within_budget) {
  const Origin origin{step_id_, "copy-on-write", (*list_)[index].name()};
  const auto unshare = [&](BufferRef& buffer) {
    if (!IsShared(buffer)) return true;
    MemoryBudget::Reservation cost(workspace_.budget);
    const size_t bytes = &buffer->device() == &workspace_.disk ? 0 : buffer->size();
    if (!cost.TryGrowIntoSpare(bytes) && within_budget) return false;
    const BufferRef pinned = std::exchange(buffer, buffer->device().Copy(*buffer, origin));
    pinned->Retire(std::move(cost), origin);
    return true;
  };
  return unshare(chunk.values) &&
         std::ranges::all_of(chunk.state.slots, unshare, &optim::Slot::values);
}

std::span<const uint32_t> Shard::SharersOf(uint32_t index) const {
  for (const std::vector<uint32_t>& sharers : list_->sharers()) {
    if (std::ranges::binary_search(sharers, index)) return sharers;
  }
  return {};
}

void Shard::CopyToSharers(uint32_t index) {
  const Tensor& source = tensors_[index];
  for (const uint32_t sharer : SharersOf(index)) {
    if (sharer == index) continue;
    tensors_[sharer].changed_at = source.changed_at;
    for (size_t chunk = 0; chunk < source.chunks.size(); ++chunk) {
      const Buffer& from = *source.chunks[chunk].values;
      const Buffer& to = *tensors_[sharer].chunks[chunk].values;
      CopyBlock(from.bytes(), to.bytes().data());
      from.device().Rest(from);
      to.device().Rest(to);
    }
  }
}

bool Shard::ApplyStep(const stored::Stepped& step, std::vector<BufferRef> folded,
                      const OptimizerAdaptor& adaptor) {
  size_t next = 0;
  for (const uint32_t index : step.tensors()) next += tensors_[index].chunks.size();
  for (const uint32_t index : step.set()) {
    tensors_[index].changed_at = step.outcome().step();
    for (Chunk& chunk : tensors_[index].chunks) {
      adaptor.SetValues(index, chunk, ToHome((*list_)[index], std::move(folded[next++])));
    }
    CopyToSharers(index);
  }
  STEPWELL_CHECK(next == folded.size());

  struct Task {
    int position;  // In `step`.
    Chunk* chunk;
    BufferRef* folded;
  };
  std::vector<Task> tasks;
  tasks.reserve(folded.size());
  uint64_t elements = 0;
  std::atomic<bool> finite = true;
  const auto run_tasks = [&] {
    workspace_.pool.ForEach(tasks.size(), std::exchange(elements, 0), [&](size_t i) {
      const Task& task = tasks[i];
      const uint32_t index = step.tensors(task.position);
      if ((*list_)[index].role() == v1::ROLE_BUFFER) {
        task.chunk->values = ToHome((*list_)[index], std::move(*task.folded));
        return;
      }
      const std::span<float> gradient = (*task.folded)->as<float>();
      Clip(gradient, step, task.position);
      if (!adaptor.Step(index, tensors_[index].steps, *task.chunk, gradient)) finite = false;
    });
    tasks.clear();
  };
  next = 0;
  for (int position = 0; position < step.tensors().size(); ++position) {
    const uint32_t index = step.tensors(position);
    Tensor& tensor = tensors_[index];
    ++tensor.steps;
    tensor.changed_at = step.outcome().step();
    if ((*list_)[index].role() == v1::ROLE_PARAMETER) NoteSlots(index, adaptor.slots(index));
    elements += list_->elements(index);
    for (Chunk& chunk : tensor.chunks) tasks.push_back({position, &chunk, &folded[next++]});
    if (SharersOf(index).empty()) continue;
    run_tasks();  // The next of them steps from this one's result.
    CopyToSharers(index);
  }
  run_tasks();
  if (step_id_ != kUnknownStep) {
    for (const uint32_t index : step.tensors()) LogOutputs(index, "apply");
    step_id_ = kUnknownStep;
  }
  return finite;
}

bool Shard::ApplyRows(const stored::Stepped& step, TableSet::Plan& plan,
                      const OptimizerAdaptor& adaptor) {
  for (const uint32_t table : step.tables()) ++tensors_[table].steps;
  tables_.Admit(plan);
  uint64_t elements = 0;
  for (const Table::Held& held : plan) elements += held.batch.floats().size();
  std::atomic<bool> finite = true;
  workspace_.pool.ForEach(plan.size(), elements, [&](size_t i) {
    const uint32_t table = plan[i].batch.shape().table;
    const auto position = std::ranges::lower_bound(step.tables(), table) - step.tables().begin();
    const auto stepper = [&](Chunk& rows, std::span<float> gradients) {
      Clip(gradients, step, step.tensors_size() + static_cast<int>(position));
      return adaptor.Step(table, tensors_[table].steps, rows, gradients);
    };
    if (!tables_.Step(plan[i], stepper)) finite = false;
  });
  return finite;
}

PinnedTensors Shard::PinChanges(uint64_t step, size_t known_tensors,
                                std::span<const uint32_t> resend) {
  const std::set<uint32_t> wanted(resend.begin(), resend.end());
  PinnedTensors pinned{.list = list_};
  std::vector<BufferRef> chunks;
  chunks.reserve(list_->first_chunk(list_->size()));
  for (uint32_t index = 0; index < tensors_.size(); ++index) {
    if (index < known_tensors && tensors_[index].changed_at <= step && !wanted.contains(index)) {
      continue;
    }
    pinned.included.push_back(index);
    for (const Chunk& chunk : tensors_[index].chunks) chunks.push_back(chunk.values);
  }
  pinned.chunks = pins_.Add(std::move(chunks), Holder::kClient);
  return pinned;
}

PinnedTensors Shard::PinWithState(Holder holder, bool with_rows) {
  std::vector<v1::Tensor> specs(list_->all().begin(), list_->all().end());
  std::vector<BufferRef> chunks;
  for (size_t index = 0; index < tensors_.size(); ++index) {
    specs[index].set_steps(tensors_[index].steps);
    for (const Chunk& chunk : tensors_[index].chunks) chunks.push_back(chunk.values);
  }
  for (size_t index = 0; index < tensors_.size(); ++index) {
    for (const std::string& slot : tensors_[index].slots) {
      v1::Tensor spec = specs[index];
      spec.set_role(v1::ROLE_STATE);
      spec.set_slot(slot);
      spec.clear_aliases();
      spec.clear_shares();
      specs.push_back(std::move(spec));
      for (Chunk& chunk : tensors_[index].chunks) chunks.push_back(chunk.state.Find(slot)->values);
    }
  }

  PinnedTensors pinned;
  pinned.included.resize(specs.size());
  std::iota(pinned.included.begin(), pinned.included.end(), 0);
  pinned.list = TensorList::Create(std::move(specs)).value();
  pinned.chunks = pins_.Add(std::move(chunks), holder);
  pinned.with_rows = with_rows;
  if (with_rows) pinned.chunks = tables_.PinAfter(std::move(pinned.chunks), holder);
  return pinned;
}

}  // namespace stepwell::server
