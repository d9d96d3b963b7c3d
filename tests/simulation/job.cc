#include "tests/simulation/job.h"

#include <array>
#include <atomic>
#include <utility>

#include "base/status_macros.h"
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

void AddTable(v1::ImportRequest& request) {
  v1::Tensor& table = *request.add_tensors() = Parameter("table", 0);
  table.add_shape(1);
  table.set_role(v1::ROLE_TABLE);
  table.set_device(v1::DEVICE_DISK);
  table.mutable_table()->mutable_init()->set_std(1);
  table.mutable_table()->set_expire_after(3);
}

server::TensorListRef LateTensor() {
  return server::TensorList::Create(std::vector{Parameter("late", 3)}).value();
}

absl::Status Fill(server::StagedValues& values, uint64_t salt) {
  const std::array<int64_t, 2> ids = {static_cast<int64_t>(salt % 4),
                                      -static_cast<int64_t>(salt % 7)};
  const std::array<float, 2> rows = {static_cast<float>(salt), 1};
  Payload data;
  server::Slices slices;
  for (uint32_t index = 0; index < values.tensors().size(); ++index) {
    if (values.tensors()[index].role() == v1::ROLE_TABLE) {
      if (values.tensors()[index].shard() != 0) continue;
      v1::Slice& slice = *slices.Add();
      slice.set_index(index);
      slice.set_count(ids.size());
      slice.mutable_rows()->set_width(1);
      data.Append(std::as_bytes(std::span(ids)));
      data.Append(std::as_bytes(std::span(rows)));
      continue;
    }
    const Part part = OwnPart(values.tensors()[index]);
    v1::Slice& slice = *slices.Add();
    slice.set_index(index);
    slice.set_offset(part.offset);
    for (uint64_t i = part.offset; i < part.offset + part.count; ++i) {
      slice.add_floats(static_cast<float>((salt * 31 + uint64_t{index} * 7 + i) % 23) - 11.5F);
    }
  }
  return values.Add(slices, data);
}

server::Waiter Impatient() {
  static const std::atomic<bool> at_once = true;
  return server::Waiter([](const std::string& reason) { return absl::CancelledError(reason); },
                        &at_once);
}

absl::Status OnModel(World& world, const std::function<absl::Status(server::Model&)>& act) {
  return world.Call(0, [&] {
    ASSIGN_OR_RETURN(const auto model, world.lead().Find(kModel));
    return act(*model);
  });
}

absl::Status OnJob(World& world, const std::function<absl::Status(server::Job&)>& act) {
  return OnModel(world, [&](server::Model& model) {
    ASSIGN_OR_RETURN(const auto job, model.job());
    return act(*job);
  });
}

absl::Status StageOn(World& world, size_t shard, const v1::Session& session, uint64_t sequence,
                     const Filler& fill) {
  return world.Deliver(shard, [&world, shard, session, sequence, fill] {
    const auto part = world.follower(shard).Find(session);
    std::unique_ptr<server::StagedValues> values = part ? part->BeginPush(session) : nullptr;
    if (!values) return absl::OkStatus();
    RETURN_IF_ERROR(fill(*values));
    part->Stage(session, sequence, std::move(values));
    return absl::OkStatus();
  });
}

absl::StatusOr<Incoming> PushToLead(World& world, const v1::Session& session, const v1::Push& push,
                                    const Filler& fill) {
  const auto update = std::make_shared<Incoming>();
  RETURN_IF_ERROR(world.Deliver(0, [&world, session, push, fill, update] {
    ASSIGN_OR_RETURN(const auto model, world.lead().Find(session));
    ASSIGN_OR_RETURN(const auto job, model->job(/*repeating=*/true));
    ASSIGN_OR_RETURN(auto values, job->BeginPush(session));
    RETURN_IF_ERROR(fill(*values));
    server::Waiter waiter = Impatient();
    ASSIGN_OR_RETURN(server::Reading reading,
                     model->Push(session, push, std::move(values), waiter));
    return update->Begin(std::move(reading));
  }));
  return *update;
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
    if ((*part.list)[index].role() == v1::ROLE_STATE) continue;
    values[(*part.list)[index].name()].assign(chunk->as<float>().begin(), chunk->as<float>().end());
  }
  return part.with_rows ? TakeRows(*part.chunks) : absl::OkStatus();
}

// The ids are from -6 to 3, and each has a place for its value and one for its step.
absl::Status Incoming::TakeRows(ChunkSource& source) {
  std::vector<float>& table = values["rows"];
  table.resize(20);
  while (true) {
    ASSIGN_OR_RETURN(const BufferRef buffer, source.NextRows());
    if (!buffer) return absl::OkStatus();
    ASSIGN_OR_RETURN(const server::RowBatch batch, server::RowBatch::Parse(buffer));
    for (size_t i = 0; i < batch.size(); ++i) {
      table.at(2 * (batch.ids()[i] + 6)) += batch.row(i)[0];
      table.at(2 * (batch.ids()[i] + 6) + 1) += static_cast<float>(batch.steps()[i]);
    }
  }
}

}  // namespace stepwell::simulation
