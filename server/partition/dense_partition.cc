#include "server/partition/dense_partition.h"

#include <algorithm>
#include <atomic>
#include <numeric>
#include <optional>
#include <set>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/check.h"
#include "base/copy.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "proto/tensors.h"
#include "server/optim/gradient_kernels.h"
#include "server/optim/optimizers.h"
#include "server/partition/sparse_chunk.h"
#include "server/partition/state_spec.h"
#include "server/tables/shortages.h"
#include "server/tables/table_set.h"

namespace stepwell::server {
namespace {

// Whether anyone else holds `buffer`. If not, their reads of it are over: taking and dropping a
// reference synchronizes with the last holder's release, which use_count() alone does not.
bool IsShared(const BufferRef& buffer) { return BufferRef(buffer).use_count() > 2; }

uint64_t SharedBytes(const Chunk& chunk) {
  uint64_t bytes = IsShared(chunk.values) ? chunk.values->size() : 0;
  for (const optim::Slot& slot : chunk.state.slots) {
    if (IsShared(slot.values)) bytes += slot.values->size();
  }
  return bytes;
}

void RestAll(const Chunk& chunk) {
  chunk.values->device().Rest(*chunk.values);
  for (const optim::Slot& slot : chunk.state.slots) slot.values->device().Rest(*slot.values);
}

// A tensor's slots of optimizer state have the versions after its own.
constexpr uint64_t kVersionsPerChange = 2 * kMaxSlots;

// What a tensor or one of its slots costs besides its elements, as measured: its description in
// each of the lists, pins and manifests that a restore holds at once.
constexpr uint64_t kDescriptionBytes = 2400;

using SlotCounts = absl::flat_hash_map<std::string, size_t>;

SlotCounts CountSlots(const TensorList& tensors) {
  SlotCounts counts;
  for (const v1::Tensor& state : tensors.state())
    counts[state.name()] += IsPromisedRoom(state.slot()) ? 1 : 0;
  return counts;
}

size_t SlotsToReserve(const v1::Tensor& tensor, SlotCounts& uploaded, size_t least) {
  return tensor.role() == v1::ROLE_PARAMETER ? std::max(least, uploaded[tensor.name()]) : 0;
}

uint64_t TensorFootprint(const v1::Tensor& tensor, size_t slots) {
  const bool one_copy = IsOnDisk(tensor) || tensor.role() == v1::ROLE_PUBLISHED;
  return kDescriptionBytes * (1 + slots) + ByteCount(tensor) * (one_copy ? 1 : 2 + slots);
}

// As Clipped, from the gradient of `chunk` as it was folded, which may be sparse.
std::span<const float> GradientFor(const Chunk& chunk, const Buffer& folded,
                                   const stored::Stepped& step, int position,
                                   std::vector<float>& scratch) {
  const size_t elements = chunk.values->as<float>().size();
  if (!IsSparse(folded.size(), elements))
    return Clipped(folded.as<float>(), step, position, scratch);
  scratch.resize(elements);
  Expand(folded, scratch);
  return Clipped(scratch, step, position, scratch);
}

}  // namespace

std::span<const float> Clipped(std::span<const float> gradient, const stored::Stepped& step,
                               int position, std::vector<float>& scratch) {
  const v1::Clip& clip = step.hyperparameters().clip();
  const float scale = step.clip_scales().empty() ? 1 : step.clip_scales(position);
  if (!clip.has_value() && scale == 1) return gradient;
  if (gradient.data() != scratch.data()) scratch.assign(gradient.begin(), gradient.end());
  if (clip.has_value()) optim::Clamp(scratch, static_cast<float>(clip.value()));
  if (scale != 1) optim::Scale(scratch, scale);
  return scratch;
}

void DensePartition::Tensor::ReadProgress(const v1::Tensor& spec) {
  steps = spec.steps();
  optimizer = optim::OptimizerKind(spec.optimizer());
  scalars = spec.scalars();
}

void DensePartition::Tensor::WriteProgress(v1::Tensor& spec) const {
  spec.set_steps(steps);
  if (optimizer != v1::Optimizer::KIND_NOT_SET) spec.set_optimizer(optim::OptimizerName(optimizer));
  *spec.mutable_scalars() = scalars;
}

DensePartition::DensePartition(Workspace& workspace, absl::Duration pin_lease, std::string name)
    : workspace_(workspace),
      pin_lease_(pin_lease),
      name_(std::move(name)),
      memory_(workspace.budget),
      copies_(workspace.budget),
      pins_(workspace.device) {}

DensePartition::~DensePartition() {
  pins_.RevokeIdleSince(absl::InfiniteFuture());
  for (size_t index = 0; index < tensors_.size(); ++index) {
    const Origin origin{.operation = "unload", .tensor = (*list_)[index].name()};
    for (const Chunk& chunk : tensors_[index].chunks) {
      RetireIfPinned(chunk.values, origin);
      for (const optim::Slot& slot : chunk.state.slots) RetireIfPinned(slot.values, origin);
    }
  }
}

void DensePartition::BeginStep(uint64_t number, size_t tensors) {
  MemoryObserver* observer = workspace_.device.observer();
  if (observer == nullptr) {
    step_id_ = kUnknownStep;
  } else if (step_id_ == kUnknownStep || open_step_ != number) {
    step_id_ =
        observer->BeginStep(absl::StrCat(name_, ": step ", number, ", ", tensors, " tensors"));
    open_step_ = number;
  }
}

void DensePartition::LogOutputs(uint32_t index, std::string_view operation) const {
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
      if (slot != chunk.state.slots.end()) observer->Output(*slot->values, origin, output++);
    }
  }
}

void DensePartition::RetireIfPinned(const BufferRef& buffer, const Origin& origin) {
  if (buffer->allocation_id() != 0 && IsShared(buffer)) buffer->Retire({}, origin);
}

absl::Status DensePartition::PrepareStep(std::span<const uint32_t> tensors,
                                         const OptimizerAdaptor& adaptor,
                                         std::span<const uint32_t> set) {
  pins_.RevokeIdleSince(absl::Now() - pin_lease_);

  copies_.ShrinkTo(0);
  std::set<uint32_t> overwritten(set.begin(), set.end());
  for (const std::vector<uint32_t>& sharers : list_->sharers()) {
    overwritten.insert(sharers.begin(), sharers.end());
  }

  // In a steady step nothing is pinned and no state is missing, so this finds nothing to do.
  struct Unready {
    uint32_t index;
    size_t chunk;
    bool needs_state;
  };
  std::vector<Unready> unready;
  uint64_t elements = 0;
  size_t new_on_disk = 0;
  const auto inspect = [&](uint32_t index, bool needs_state) {
    const v1::Tensor& spec = (*list_)[index];
    for (size_t at = 0; at < tensors_[index].chunks.size(); ++at) {
      Chunk& chunk = tensors_[index].chunks[at];
      const uint64_t shared = SharedBytes(chunk);
      const bool lacks_state = needs_state && !adaptor.IsEquipped(index, spec, at, chunk);
      // A copy that is made just before its step is still in cache for that.
      if (shared > 0 && needs_state && !lacks_state && !overwritten.contains(index) &&
          !IsOnDisk(spec) && adaptor.whole(index) == nullptr && copies_.TryGrowIntoSpare(shared)) {
        continue;
      }
      if (shared > 0 || lacks_state) {
        unready.push_back({index, at, needs_state});
        elements += chunk.values->as<float>().size();
        if (!needs_state || &chunk.values->device() != &workspace_.disk) continue;
        new_on_disk +=
            std::ranges::count_if(adaptor.slots(index, spec), [&](const optim::SlotSpec& slot) {
              return chunk.state.Find(slot.name) == nullptr &&
                     SlotElements(spec, slot.name, at) > 0;
            });
      }
    }
  };
  uint64_t scratch = 0;  // Whole tensors are stepped one after another.
  for (const uint32_t index : tensors) {
    if ((*list_)[index].role() != v1::ROLE_PARAMETER) continue;
    ASSIGN_OR_RETURN(const uint64_t bytes, AdmitStep(index, adaptor));
    scratch = std::max(scratch, bytes);
  }
  if (scratch > 0) RETURN_IF_ERROR(ReserveAtLeast(footprint_ + scratch));
  for (const uint32_t index : tensors) {
    inspect(index, (*list_)[index].role() == v1::ROLE_PARAMETER);
    overwritten.erase(index);
  }
  for (const uint32_t index : overwritten) inspect(index, /*needs_state=*/false);

  ASSIGN_OR_RETURN(DiskDevice::Reservation room, workspace_.disk.Reserve(new_on_disk));
  const auto ready_all = [&](bool within_budget) {
    std::atomic<bool> ready = true;
    workspace_.pool.ForEach(unready.size(), elements, [&](size_t i) {
      const auto [index, at, needs_state] = unready[i];
      const v1::Tensor& spec = (*list_)[index];
      Chunk& chunk = tensors_[index].chunks[at];
      CheckIntact(chunk);
      if (!Unshare(index, chunk, within_budget)) ready = false;
      if (needs_state)
        adaptor.Equip(index, spec, at, chunk, {step_id_, "optimizer-state", spec.name()});
      RestAll(chunk);
    });
    room.reset();
    return ready.load();
  };
  if (ready_all(/*within_budget=*/true)) return absl::OkStatus();
  workspace_.delta_bases.Release();
  if (ready_all(/*within_budget=*/true)) return absl::OkStatus();
  pins_.RevokeIdleSince(absl::InfiniteFuture());
  if (ready_all(/*within_budget=*/true)) return absl::OkStatus();
  pins_.AwaitServer();
  // What is still shared is in the middle of a write: a frame or so for each reader.
  ready_all(/*within_budget=*/false);
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> DensePartition::AdmitStep(uint32_t index,
                                                   const OptimizerAdaptor& adaptor) {
  const v1::Tensor& spec = (*list_)[index];
  const Tensor& tensor = tensors_[index];
  const v1::Optimizer::KindCase kind = adaptor.config(index).kind_case();
  if (tensor.optimizer != kind && tensor.optimizer != v1::Optimizer::KIND_NOT_SET) {
    return InvalidArgument(
        "the optimizer of ", Describe(spec), " is ", optim::OptimizerName(tensor.optimizer),
        ", not ", optim::OptimizerName(kind), "; keep to that kind, or use a new model name");
  }
  RETURN_IF_ERROR(adaptor.CheckSteps(index, spec));
  RETURN_IF_ERROR(ReserveSlots(index, adaptor.slots(index, spec)));
  const optim::WholeTensorOptimizer* whole = adaptor.whole(index);
  if (whole == nullptr || tensor.chunks.empty()) return 0;
  const uint64_t paged_in = IsOnDisk(spec) ? ByteCount(spec) * (1 + tensor.reserved_slots) : 0;
  return whole->ScratchBytes(ShapeOf(spec)) + paged_in;
}

absl::Status DensePartition::ReserveSlots(uint32_t index, const optim::SlotSpecs& needed) {
  Tensor& tensor = tensors_[index];
  if (tensor.chunks.empty()) return absl::OkStatus();
  optim::State& state = tensor.chunks.front().state;
  const size_t present = std::ranges::count_if(state.slots, IsPromisedRoom, &optim::Slot::name);
  const size_t missing = std::ranges::count_if(needed, [&](const optim::SlotSpec& spec) {
    return state.Find(spec.name) == nullptr && IsPromisedRoom(spec.name);
  });
  if (const size_t slots = present + missing; slots > tensor.reserved_slots) {
    const v1::Tensor& spec = (*list_)[index];
    const uint64_t extra =
        TensorFootprint(spec, slots) - TensorFootprint(spec, tensor.reserved_slots);
    RETURN_IF_ERROR(ReserveAtLeast(footprint_ + extra));
    footprint_ += extra;
    if (IsOnDisk(spec)) disk_bytes_ += (slots - tensor.reserved_slots) * ByteCount(spec);
    tensor.reserved_slots = slots;
  }
  return absl::OkStatus();
}

void DensePartition::NoteSlots(uint32_t index, const optim::SlotSpecs& used) {
  std::vector<std::string>& slots = tensors_[index].slots;
  for (const optim::SlotSpec& spec : used) {
    if (std::ranges::find(slots, spec.name) == slots.end()) slots.emplace_back(spec.name);
  }
}

void DensePartition::CheckIntact(const Chunk& chunk) {
  if (&chunk.values->device() != &workspace_.disk) return;
  const auto intact = [](const BufferRef& buffer) { return DiskDevice::IsIntact(*buffer); };
  if (intact(chunk.values) && std::ranges::all_of(chunk.state.slots, intact, &optim::Slot::values))
    return;
  pins_.NoteDamage();
}

bool DensePartition::Unshare(uint32_t index, Chunk& chunk, bool within_budget) {
  const auto unshare = [&](BufferRef& buffer) {
    if (!IsShared(buffer)) return true;
    MemoryBudget::Reservation cost(workspace_.budget);
    const bool on_disk = &buffer->device() == &workspace_.disk;
    const auto room = workspace_.disk.Reserve(on_disk ? 1 : 0);
    const bool fits = on_disk ? room.ok() : cost.TryGrowIntoSpare(buffer->size());
    if (!fits && within_budget) return false;
    ReplaceWithCopy(index, buffer, std::move(cost));
    return true;
  };
  return unshare(chunk.values) &&
         std::ranges::all_of(chunk.state.slots, unshare, &optim::Slot::values);
}

void DensePartition::ReplaceWithCopy(uint32_t index, BufferRef& buffer,
                                     MemoryBudget::Reservation cost) {
  const Origin origin{step_id_, "copy-on-write", (*list_)[index].name()};
  const BufferRef pinned = std::exchange(buffer, buffer->device().Copy(*buffer, origin));
  pinned->Retire(std::move(cost), origin);
}

bool DensePartition::StepChunk(const stored::Stepped& step, int position, Chunk& chunk,
                               const Buffer& gradient, const OptimizerAdaptor& adaptor) {
  CheckIntact(chunk);
  std::vector<float> scratch;
  const uint32_t index = step.tensors(position);
  return adaptor.Step(index, tensors_[index].steps, chunk,
                      GradientFor(chunk, gradient, step, position, scratch),
                      &tensors_[index].scalars);
}

bool DensePartition::StepWhole(const stored::Stepped& step, int position,
                               std::span<const BufferRef> gradient,
                               const OptimizerAdaptor& adaptor) {
  const uint32_t index = step.tensors(position);
  Tensor& tensor = tensors_[index];
  for (const Chunk& chunk : tensor.chunks) CheckIntact(chunk);
  const auto clipped = [&](size_t chunk, std::vector<float>& scratch) {
    return GradientFor(tensor.chunks[chunk], *gradient[chunk], step, position, scratch);
  };
  return adaptor.StepWhole(index, (*list_)[index], tensor.steps, tensor.chunks, clipped,
                           workspace_.pool);
}

std::span<const uint32_t> DensePartition::SharersOf(uint32_t index) const {
  for (const std::vector<uint32_t>& sharers : list_->sharers()) {
    if (std::ranges::binary_search(sharers, index)) return sharers;
  }
  return {};
}

void DensePartition::CopyToSharers(uint32_t index) {
  const Tensor& source = tensors_[index];
  for (const uint32_t sharer : SharersOf(index)) {
    if (sharer == index) continue;
    NoteChange(tensors_[sharer], source.changed_at);
    for (size_t chunk = 0; chunk < source.chunks.size(); ++chunk) {
      const Buffer& from = *source.chunks[chunk].values;
      const Buffer& to = *tensors_[sharer].chunks[chunk].values;
      CopyBlock(from.bytes(), to.bytes().data());
      from.device().Rest(from);
      to.device().Rest(to);
    }
  }
}

bool DensePartition::ApplyStep(const stored::Stepped& step, std::vector<BufferRef> folded,
                               const OptimizerAdaptor& adaptor) {
  size_t next = 0;
  for (const uint32_t index : step.tensors()) next += tensors_[index].chunks.size();
  for (const uint32_t index : step.set()) {
    NoteChange(tensors_[index], step.outcome().step());
    for (Chunk& chunk : tensors_[index].chunks) {
      CheckIntact(chunk);
      adaptor.SetValues(index, chunk,
                        ToDeviceOf((*list_)[index], std::move(folded[next++]), workspace_));
      RestAll(chunk);
    }
    CopyToSharers(index);
  }
  STEPWELL_CHECK(next == folded.size());
  for (const uint32_t table : step.tables()) ++tensors_[table].steps;

  struct Task {
    int position;  // In `step`.
    Chunk* chunk;
    BufferRef* folded;
    MemoryBudget::Reservation copies;
  };
  std::vector<Task> tasks;
  tasks.reserve(folded.size());
  uint64_t elements = 0;
  std::atomic<bool> finite = true;
  const auto run_tasks = [&] {
    workspace_.pool.ForEach(tasks.size(), std::exchange(elements, 0), [&](size_t i) {
      Task& task = tasks[i];
      const uint32_t index = step.tensors(task.position);
      if ((*list_)[index].role() == v1::ROLE_BUFFER) {
        task.chunk->values = ToDeviceOf((*list_)[index], std::move(*task.folded), workspace_);
        return;
      }
      const auto unshare = [&](BufferRef& buffer) {
        if (task.copies.bytes() == 0 || !IsShared(buffer)) return;
        ReplaceWithCopy(index, buffer, task.copies.Split(buffer->size()));
      };
      unshare(task.chunk->values);
      for (optim::Slot& slot : task.chunk->state.slots) unshare(slot.values);
      if (!StepChunk(step, task.position, *task.chunk, **task.folded, adaptor)) {
        finite = false;
      }
    });
    tasks.clear();
  };
  next = 0;
  for (int position = 0; position < step.tensors().size(); ++position) {
    const uint32_t index = step.tensors(position);
    Tensor& tensor = tensors_[index];
    ++tensor.steps;
    NoteChange(tensor, step.outcome().step());
    const bool parameter = (*list_)[index].role() == v1::ROLE_PARAMETER;
    if (parameter) {
      tensor.optimizer = adaptor.config(index).kind_case();
      NoteSlots(index, adaptor.slots(index, (*list_)[index]));
    }
    if (parameter && adaptor.whole(index) != nullptr) {
      const auto gradient = std::span(folded).subspan(next, tensor.chunks.size());
      if (!StepWhole(step, position, gradient, adaptor)) finite = false;
      next += gradient.size();
    } else {
      elements += list_->elements(index);
      const bool may_copy = copies_.bytes() > 0 && parameter;
      for (Chunk& chunk : tensor.chunks) {
        tasks.push_back(
            {position, &chunk, &folded[next++], copies_.Split(may_copy ? SharedBytes(chunk) : 0)});
      }
    }
    if (SharersOf(index).empty()) continue;
    run_tasks();  // The next of them steps from this one's result.
    CopyToSharers(index);
  }
  run_tasks();
  for (const uint32_t index : step.tensors()) {
    if ((*list_)[index].role() != v1::ROLE_PARAMETER) continue;
    adaptor.Advance(index, tensors_[index].steps, tensors_[index].scalars);
  }
  copies_.ShrinkTo(0);
  if (step_id_ != kUnknownStep) {
    for (const uint32_t index : step.tensors()) LogOutputs(index, "apply");
    step_id_ = kUnknownStep;
  }
  return finite;
}

absl::Status DensePartition::ReserveForVersion(uint64_t bytes, size_t new_tensors) {
  const uint64_t needed = footprint_ + bytes + new_tensors * kDescriptionBytes;
  pins_.RevokeIdleSince(absl::Now() - pin_lease_);
  if (ReserveAtLeast(needed).ok()) return absl::OkStatus();
  const MemoryBudget& budget = workspace_.budget;
  if (needed <= budget.limit()) {
    pins_.RevokeIdleSince(absl::InfiniteFuture());
    pins_.AwaitServer();
    if (ReserveAtLeast(needed).ok()) return absl::OkStatus();
  }
  return NoMemoryForVersion(needed, budget.limit() - budget.reserved() + memory_.bytes());
}

void DensePartition::Replace(TensorListRef list, std::vector<BufferRef> values, uint64_t step) {
  const TensorListRef old_list = std::exchange(list_, std::move(list));
  std::vector<Tensor> old = std::exchange(tensors_, std::vector<Tensor>(list_->size()));
  auto next = values.begin();
  for (size_t index = 0; index < tensors_.size(); ++index) {
    Tensor& tensor = tensors_[index];
    tensor.chunks.resize(ChunkCount(list_->elements(index)));
    for (Chunk& chunk : tensor.chunks) chunk.values = std::move(*next++);
    // Readers are sent every tensor, if only its checksums. A snapshot writes those that differ.
    NoteChange(tensor, step);
    const std::optional<uint32_t> before = old_list->Find((*list_)[index].name());
    if (!before || old[*before].chunks.size() != tensor.chunks.size()) continue;
    size_t kept = 0;
    for (size_t chunk = 0; chunk < tensor.chunks.size(); ++chunk) {
      BufferRef& earlier = old[*before].chunks[chunk].values;
      if (earlier != tensor.chunks[chunk].values) continue;
      earlier.reset();
      ++kept;
    }
    if (old_list == list_ && kept == tensor.chunks.size()) tensor.version = old[*before].version;
  }
  // What was reserved beside the old version now pays for as much of that as readers still hold.
  for (size_t index = 0; index < old.size(); ++index) {
    for (const Chunk& chunk : old[index].chunks) {
      if (!chunk.values || !IsShared(chunk.values)) continue;
      chunk.values->Retire(memory_.Split(chunk.values->size()),
                           {.operation = "publish", .tensor = (*old_list)[index].name()});
    }
  }
  old.clear();
  Measure();
  ReleaseSurplus();
}

std::vector<BufferRef> DensePartition::Values() const {
  std::vector<BufferRef> values;
  values.reserve(list_->first_chunk(list_->size()));
  for (size_t index = 0; index < tensors_.size(); ++index) {
    const bool on_disk = IsOnDisk((*list_)[index]);
    for (const Chunk& chunk : tensors_[index].chunks) {
      values.push_back(on_disk ? nullptr : chunk.values);
    }
  }
  return values;
}

PinnedTensors DensePartition::PinChanges(uint64_t step, size_t known_tensors,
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

std::vector<uint64_t> DensePartition::Versions() const {
  std::vector<uint64_t> versions;
  versions.reserve(tensors_.size());
  for (const Tensor& tensor : tensors_) versions.push_back(tensor.version);
  for (const Tensor& tensor : tensors_) {
    for (size_t slot = 1; slot <= tensor.slots.size(); ++slot) {
      versions.push_back(tensor.version + slot);
    }
  }
  return versions;
}

void DensePartition::NoteChange(Tensor& tensor, uint64_t step) {
  tensor.changed_at = step;
  tensor.version = last_version_ += kVersionsPerChange;
}

PinnedTensors DensePartition::PinWithState(Holder holder, const TableSet* tables) {
  std::vector<v1::Tensor> specs(list_->all().begin(), list_->all().end());
  std::vector<BufferRef> chunks;
  for (size_t index = 0; index < tensors_.size(); ++index) {
    tensors_[index].WriteProgress(specs[index]);
    if (tables != nullptr && specs[index].has_table()) tables->UpdateSpec(index, specs[index]);
    for (const Chunk& chunk : tensors_[index].chunks) chunks.push_back(chunk.values);
  }
  for (size_t index = 0; index < tensors_.size(); ++index) {
    for (const std::string& slot : tensors_[index].slots) {
      specs.push_back(StateSpec(specs[index], slot));
      for (Chunk& chunk : tensors_[index].chunks) {
        if (const optim::Slot* part = chunk.state.Find(slot)) chunks.push_back(part->values);
      }
    }
  }

  PinnedTensors pinned;
  pinned.included.resize(specs.size());
  std::iota(pinned.included.begin(), pinned.included.end(), 0);
  pinned.list = TensorList::Create(std::move(specs)).value();
  pinned.chunks = pins_.Add(std::move(chunks), holder);
  return pinned;
}

uint64_t SizeOfChunks(std::span<const BufferRef> chunks) {
  uint64_t bytes = 0;
  for (const BufferRef& chunk : chunks) bytes += chunk->size();
  return bytes;
}

bool IsOnDisk(const v1::Tensor& tensor) {
  return tensor.device() == v1::DEVICE_DISK && tensor.dtype() == v1::DTYPE_F32 &&
         OwnPart(tensor).count >= kChunkElements;
}

Device& DeviceOf(const v1::Tensor& tensor, Workspace& workspace) {
  return IsOnDisk(tensor) ? static_cast<Device&>(workspace.disk) : workspace.device;
}

size_t ChunksOnDisk(const TensorList& tensors) {
  size_t chunks = 0;
  for (const v1::Tensor& tensor : tensors.all()) {
    if (IsOnDisk(tensor)) chunks += ChunkCount(OwnPart(tensor).count);
  }
  return chunks;
}

BufferRef ToDeviceOf(const v1::Tensor& tensor, BufferRef chunk, Workspace& workspace) {
  Device& device = DeviceOf(tensor, workspace);
  return &chunk->device() == &device ? std::move(chunk) : device.Copy(*chunk);
}

ModelMemory DensePartition::memory() const {
  const uint64_t with_state = state_bytes() - disk_bytes_;
  ModelMemory memory{.parameters = value_bytes_ - disk_value_bytes_};
  memory.optimizer_state = with_state - memory.parameters;
  memory.gradient = memory_.bytes() - std::min(memory_.bytes(), with_state);
  return memory;
}

uint64_t DensePartition::Footprint(const TensorList& tensors, size_t slots) {
  SlotCounts uploaded = CountSlots(tensors);
  uint64_t bytes = 0;
  for (const v1::Tensor& tensor : tensors.values()) {
    bytes += TensorFootprint(tensor, SlotsToReserve(tensor, uploaded, slots));
  }
  return bytes;
}

size_t DensePartition::PromisedSlots() const {
  std::optional<size_t> fewest;
  for (size_t index = 0; index < tensors_.size(); ++index) {
    if ((*list_)[index].role() != v1::ROLE_PARAMETER) continue;
    fewest = std::min(fewest.value_or(SIZE_MAX), tensors_[index].reserved_slots);
  }
  return fewest.value_or(0);
}

absl::Status DensePartition::ReserveAtLeast(uint64_t bytes) {
  const auto grow = [&] { return memory_.TryGrow(bytes - memory_.bytes()); };
  if (bytes <= memory_.bytes() || grow() || (workspace_.delta_bases.Release() && grow())) {
    return absl::OkStatus();
  }
  const MemoryBudget& budget = workspace_.budget;
  return NoMemoryForModel(bytes, budget.limit() - budget.reserved() + memory_.bytes(),
                          budget.limit());
}

void DensePartition::ReleaseSurplus() {
  memory_.ShrinkTo(footprint_);
  copies_.ShrinkTo(0);
  install_room_.reset();
}

absl::Status DensePartition::ReserveDisk(const TensorList& upload,
                                         std::span<const BufferRef> chunks) {
  const size_t there = std::ranges::count(chunks, &workspace_.disk,
                                          [](const BufferRef& chunk) { return &chunk->device(); });
  install_room_.reset();
  ASSIGN_OR_RETURN(install_room_, workspace_.disk.Reserve(ChunksOnDisk(upload) - there));
  return absl::OkStatus();
}

absl::Status NoMemoryForModel(uint64_t needed, uint64_t available, uint64_t limit) {
  return WithMissingBytes(
      ShortOfMemory("the model needs ", FormatBytes(needed),
                    " for its parameters, optimizer state and one gradient, but only ",
                    FormatBytes(available), " of the server's ", FormatBytes(limit),
                    " for tensors is free; ", kRaiseMemoryLimit, ", or delete a model"),
      needed - available);
}

absl::Status NoMemoryForVersion(uint64_t needed, uint64_t available) {
  return WithMissingBytes(
      ShortOfMemory("the model, with room for its next version, needs ", FormatBytes(needed),
                    " of memory, but only ", FormatBytes(available), " is free; ",
                    kRaiseMemoryLimit, ", or delete a model"),
      needed - std::min(needed, available));
}

absl::StatusOr<TensorListRef> DensePartition::Extended(const TensorList& upload) const {
  std::vector<v1::Tensor> specs(list_->all().begin(), list_->all().end());
  for (const v1::Tensor& spec : upload.values()) ClearProgress(specs.emplace_back(spec));
  return TensorList::Create(std::move(specs));
}

absl::Status DensePartition::PrepareInstall(const TensorList& upload, size_t slots) {
  ASSIGN_OR_RETURN(const TensorListRef extended, Extended(upload));
  for (const v1::Tensor& state : upload.state()) {
    const std::optional<uint32_t> owner = extended->Find(state.name());
    if (!owner) return InvalidArgument(Describe(state), " has no parameter; add that first");
    RETURN_IF_ERROR(extended->CheckMatches(*owner, state));
  }
  uint64_t extra = Footprint(upload, slots);
  for (const auto& [name, count] : CountSlots(upload)) {
    const std::optional<uint32_t> index = list_->Find(name);
    if (index && count > tensors_[*index].reserved_slots) {
      extra += TensorFootprint((*list_)[*index], count) -
               TensorFootprint((*list_)[*index], tensors_[*index].reserved_slots);
    }
  }
  return ReserveAtLeast(footprint_ + extra);
}

void DensePartition::Amend(TensorListRef list,
                           const google::protobuf::RepeatedPtrField<v1::Tensor>& amendments) {
  for (size_t index = 0; index < tensors_.size(); ++index) {
    if (!(*list)[index].removed()) continue;
    const Origin origin{.operation = "remove", .tensor = (*list_)[index].name()};
    for (const Chunk& chunk : tensors_[index].chunks) {
      RetireIfPinned(chunk.values, origin);
      for (const optim::Slot& slot : chunk.state.slots) RetireIfPinned(slot.values, origin);
    }
    tensors_[index] = {};
  }
  list_ = std::move(list);
  Measure();
  for (const v1::Tensor& amendment : amendments) {
    if (amendment.role() != v1::ROLE_TABLE || amendment.steps() == 0) continue;
    tensors_[list_->Find(amendment.name()).value_or(0)].steps = amendment.steps();
  }
}

void DensePartition::Install(const TensorList& upload, std::vector<BufferRef> chunks, size_t slots,
                             uint64_t step) {
  step_id_ = kUnknownStep;  // A step that is still open was refused.
  list_ = Extended(upload).value();
  auto next = chunks.begin();
  for (const v1::Tensor& spec : upload.values()) {
    Tensor& tensor = tensors_.emplace_back();
    tensor.ReadProgress(spec);
    NoteChange(tensor, step);
    tensor.chunks.resize(ChunkCount(OwnPart(spec).count));
    for (Chunk& chunk : tensor.chunks)
      chunk.values = ToDeviceOf(spec, std::move(*next++), workspace_);
  }

  SlotCounts uploaded = CountSlots(upload);
  const auto owner = [&](const v1::Tensor& state) -> Tensor& {
    return tensors_[list_->Find(state.name()).value_or(0)];
  };
  for (const v1::Tensor& state : upload.state()) {
    owner(state).slots.clear();
    for (Chunk& chunk : owner(state).chunks) {
      for (const optim::Slot& slot : chunk.state.slots) {
        RetireIfPinned(slot.values, {.operation = "install", .tensor = state.name()});
      }
      chunk.state = {};
    }
  }
  for (const v1::Tensor& state : upload.state()) {
    Tensor& tensor = owner(state);
    tensor.ReadProgress(state);
    tensor.slots.push_back(state.slot());
    NoteChange(tensor, tensor.changed_at);
    for (Chunk& chunk : std::span(tensor.chunks).first(ChunkCount(OwnPart(state).count))) {
      chunk.state.slots.push_back({.name = state.slot(), .values = std::move(*next++)});
      chunk.state =
          optim::SimpleOptimizer::ToDevice(std::move(chunk.state), chunk.values->device());
    }
  }

  const size_t first_new = tensors_.size() - upload.values().size();
  for (size_t index = 0; index < tensors_.size(); ++index) {
    size_t& reserved = tensors_[index].reserved_slots;
    reserved = SlotsToReserve((*list_)[index], uploaded, index < first_new ? reserved : slots);
    if (index >= first_new) LogOutputs(index, "install");
  }
  install_room_.reset();
  Measure();
}

void DensePartition::KeepVersions(const stored::Manifest& record) {
  for (int index = 0; index < std::min<int>(tensors_.size(), record.versions_size()); ++index) {
    tensors_[index].version = record.versions(index);
  }
}

void DensePartition::Measure() {
  footprint_ = value_bytes_ = gradient_bytes_ = disk_bytes_ = disk_value_bytes_ = 0;
  for (size_t index = 0; index < tensors_.size(); ++index) {
    const v1::Tensor& spec = (*list_)[index];
    const size_t slots = tensors_[index].reserved_slots;
    footprint_ += TensorFootprint(spec, slots);
    value_bytes_ += ByteCount(spec);
    if (spec.role() != v1::ROLE_PUBLISHED) gradient_bytes_ += ByteCount(spec);
    if (IsOnDisk(spec)) {
      disk_value_bytes_ += ByteCount(spec);
      disk_bytes_ += ByteCount(spec) * (1 + slots);
    }
  }
}

}  // namespace stepwell::server
