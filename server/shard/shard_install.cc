// How a shard grows, and the memory that it is promised for that.

#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "proto/tensors.h"
#include "server/shard/shard.h"
#include "server/tables/short_of_memory.h"

namespace stepwell::server {
namespace {

// Roughly what a tensor costs besides its elements: its description, its entries in lists and pins.
constexpr uint64_t kTensorOverhead = 1024;

using SlotCounts = absl::flat_hash_map<std::string, size_t>;

SlotCounts CountSlots(const TensorList& tensors) {
  SlotCounts counts;
  for (const v1::Tensor& state : tensors.state()) ++counts[state.name()];
  return counts;
}

size_t SlotsToReserve(const v1::Tensor& tensor, SlotCounts& uploaded, size_t least) {
  return tensor.role() == v1::ROLE_PARAMETER ? std::max(least, uploaded[tensor.name()]) : 0;
}

uint64_t TensorFootprint(const v1::Tensor& tensor, size_t slots) {
  return kTensorOverhead + ByteCount(tensor) * (IsOnDisk(tensor) ? 1 : 2 + slots);
}

}  // namespace

bool IsOnDisk(const v1::Tensor& tensor) {
  return tensor.device() == v1::DEVICE_DISK && tensor.dtype() == v1::DTYPE_F32 &&
         OwnPart(tensor).count >= kChunkElements;
}

BufferRef Shard::ToHome(const v1::Tensor& tensor, BufferRef chunk) const {
  if (!IsOnDisk(tensor) || &chunk->device() == &workspace_.disk) return chunk;
  return workspace_.disk.Copy(*chunk);
}

ModelMemory Shard::memory() const {
  const uint64_t with_state = state_bytes() - disk_bytes_;
  ModelMemory memory{.parameters = value_bytes_ - disk_value_bytes_};
  memory.optimizer_state = with_state - memory.parameters;
  memory.gradient = memory_.bytes() - std::min(memory_.bytes(), with_state);
  memory.tables = tables_.memory_bytes();
  return memory;
}

uint64_t Shard::Footprint(const TensorList& tensors, size_t slots) {
  SlotCounts uploaded = CountSlots(tensors);
  uint64_t bytes = 0;
  for (const v1::Tensor& tensor : tensors.values()) {
    bytes += TensorFootprint(tensor, SlotsToReserve(tensor, uploaded, slots));
  }
  return bytes;
}

size_t Shard::PromisedSlots() const {
  std::optional<size_t> fewest;
  for (size_t index = 0; index < tensors_.size(); ++index) {
    if ((*list_)[index].role() != v1::ROLE_PARAMETER) continue;
    fewest = std::min(fewest.value_or(SIZE_MAX), tensors_[index].reserved_slots);
  }
  return fewest.value_or(0);
}

absl::Status Shard::ReserveAtLeast(uint64_t bytes) {
  if (bytes <= memory_.bytes() || memory_.TryGrow(bytes - memory_.bytes())) return absl::OkStatus();
  if (tables_.GiveWay() && memory_.TryGrow(bytes - memory_.bytes())) return absl::OkStatus();
  const MemoryBudget& budget = workspace_.budget;
  return NoMemoryForModel(bytes, budget.limit() - budget.reserved() + memory_.bytes(),
                          budget.limit());
}

absl::Status NoMemoryForModel(uint64_t needed, uint64_t available, uint64_t limit) {
  return ShortOfMemory("the model needs ", FormatBytes(needed),
                       " for its parameters, optimizer state and one gradient, but only ",
                       FormatBytes(available), " of the server's ", FormatBytes(limit),
                       " for tensors is free; ", kRaiseMemoryLimit, ", or delete a model");
}

absl::StatusOr<TensorListRef> Shard::Extended(const TensorList& upload) const {
  std::vector<v1::Tensor> specs(list_->all().begin(), list_->all().end());
  for (const v1::Tensor& spec : upload.values()) specs.emplace_back(spec).clear_steps();
  return TensorList::Create(std::move(specs));
}

absl::Status Shard::PrepareInstall(const TensorList& upload, size_t slots) {
  ASSIGN_OR_RETURN(const TensorListRef extended, Extended(upload));
  for (const v1::Tensor& state : upload.state()) {
    const std::optional<uint32_t> owner = extended->Find(state.name());
    if (!owner) return InvalidArgument(Describe(state), " has no parameter; add that first");
    RETURN_IF_ERROR(extended->CheckMatches(*owner, state));
  }
  uint64_t extra = Footprint(upload, slots);
  for (const auto& [name, count] : CountSlots(upload)) {
    const std::optional<uint32_t> index = list_->Find(name);
    if (index && !IsOnDisk((*list_)[*index]) && count > tensors_[*index].reserved_slots) {
      extra += (count - tensors_[*index].reserved_slots) * ByteCount((*list_)[*index]);
    }
  }
  return ReserveAtLeast(footprint_ + extra);
}

void Shard::Amend(TensorListRef list,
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

void Shard::Install(const TensorList& upload, std::vector<BufferRef> chunks, size_t slots,
                    uint64_t step) {
  step_id_ = kUnknownStep;  // A step that is still open was refused.
  list_ = Extended(upload).value();
  auto next = chunks.begin();
  for (const v1::Tensor& spec : upload.values()) {
    if (spec.role() == v1::ROLE_TABLE) tables_.Add(tensors_.size(), spec);
    Tensor& tensor = tensors_.emplace_back(Tensor{.steps = spec.steps(), .changed_at = step});
    tensor.chunks.resize(ChunkCount(OwnPart(spec).count));
    for (Chunk& chunk : tensor.chunks) chunk.values = ToHome(spec, std::move(*next++));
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
    tensor.steps = state.steps();
    tensor.slots.push_back(state.slot());
    const v1::Tensor& spec = (*list_)[list_->Find(state.name()).value_or(0)];
    for (Chunk& chunk : tensor.chunks) {
      chunk.state.slots.push_back(
          {.name = state.slot(), .values = ToHome(spec, std::move(*next++))});
    }
  }

  const size_t first_new = tensors_.size() - upload.values().size();
  for (size_t index = 0; index < tensors_.size(); ++index) {
    size_t& reserved = tensors_[index].reserved_slots;
    reserved = SlotsToReserve((*list_)[index], uploaded, index < first_new ? reserved : slots);
    if (index >= first_new) LogOutputs(index, "install");
  }
  Measure();
}

void Shard::Measure() {
  footprint_ = value_bytes_ = disk_bytes_ = disk_value_bytes_ = 0;
  for (size_t index = 0; index < tensors_.size(); ++index) {
    const v1::Tensor& spec = (*list_)[index];
    const size_t slots = tensors_[index].reserved_slots;
    footprint_ += TensorFootprint(spec, slots);
    value_bytes_ += ByteCount(spec);
    if (IsOnDisk(spec)) {
      disk_value_bytes_ += ByteCount(spec);
      disk_bytes_ += ByteCount(spec) * (1 + slots);
    }
  }
}

}  // namespace stepwell::server
