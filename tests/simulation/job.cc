#include "tests/simulation/job.h"

#include <utility>

#include "proto/tensors.h"

namespace stepwell::simulation {
namespace {

v1::Tensor Parameter(const std::string& name, uint64_t elements) {
  v1::Tensor tensor;
  tensor.set_name(name);
  tensor.add_shape(elements);
  return tensor;
}

}  // namespace

v1::ImportRequest NewModel(const std::string& name, uint32_t workers) {
  v1::ImportRequest request;
  request.set_model(name);
  request.set_request_id(1);
  for (const char* tensor : {"a", "b", "c", "d"}) *request.add_tensors() = Parameter(tensor, 2);
  v1::Job& job = *request.mutable_job();
  job.mutable_mode()->mutable_sync()->set_workers(workers);
  job.mutable_hyperparameters()->mutable_optimizer()->mutable_adamw();
  job.mutable_hyperparameters()->mutable_optimizer()->set_lr(0.1);
  job.mutable_hyperparameters()->mutable_clip()->set_norm(0.5);
  return request;
}

server::TensorListRef LateTensor() {
  return server::TensorList::Create(std::vector{Parameter("late", 3)}).value();
}

absl::Status Fill(server::StagedValues& values, uint64_t salt) {
  server::Slices slices;
  for (uint32_t index = 0; index < values.tensors().size(); ++index) {
    const Part part = OwnPart(values.tensors()[index]);
    v1::Slice& slice = *slices.Add();
    slice.set_index(index);
    slice.set_offset(part.offset);
    for (uint64_t i = part.offset; i < part.offset + part.count; ++i) {
      slice.add_floats(static_cast<float>((salt * 31 + uint64_t{index} * 7 + i) % 23) - 11.5F);
    }
  }
  Payload none;
  return values.Add(slices, none);
}

absl::Status Incoming::Begin(server::Reading reading) {
  header = std::move(reading.header);
  values.clear();
  next_shard_ = 1;
  // A part that never comes stays as it is here, and fails the comparison.
  for (const v1::Tensor& tensor : reading.tensors.list->values()) {
    values[tensor.name()].assign(ElementCount(tensor), -1e9F);
  }
  return Take(reading.tensors);
}

absl::Status Incoming::FetchNext(World& world, Fate& fate) {
  peer::Claim claim;
  claim.ParseFromString(header.claim());
  if (fate.removed == Removed::kReadsPinEveryShard) {
    claim.set_pin(0);
    claim.set_state(world.last_decision());
  }
  const size_t shard = next_shard_++;
  return world.Call(shard, [&] {
    ASSIGN_OR_RETURN(const server::Reading part,
                     world.follower(shard).Fetch(kModel, claim.SerializeAsString()));
    return Take(part.tensors);
  });
}

absl::Status Incoming::Take(const server::PinnedTensors& part) {
  for (const uint32_t index : part.included) {
    if (part.list->elements(index) == 0) continue;
    ASSIGN_OR_RETURN(const BufferRef chunk, part.chunks->Next());
    values[(*part.list)[index].name()].assign(chunk->as<float>().begin(), chunk->as<float>().end());
  }
  return absl::OkStatus();
}

}  // namespace stepwell::simulation
