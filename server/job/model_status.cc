#include "server/job/model_status.h"

#include <algorithm>
#include <vector>

#include "proto/tensors.h"
#include "server/optim/optimizers.h"
#include "server/partition/placement.h"
#include "server/partition/table_spec.h"
#include "server/rounds/mode.h"

namespace stepwell::server {
namespace {

void AddPart(const v1::TableStatus& part, v1::TableStatus& table) {
  if (part.device() == v1::DEVICE_DISK) table.set_device(v1::DEVICE_DISK);
  table.set_rows(table.rows() + part.rows());
  table.set_bytes(table.bytes() + part.bytes());
  table.set_memory_bytes(table.memory_bytes() + part.memory_bytes());
  table.set_cache_hits(table.cache_hits() + part.cache_hits());
  table.set_cache_misses(table.cache_misses() + part.cache_misses());
  table.set_earliest_since(std::max(table.earliest_since(), part.earliest_since()));
  table.set_evictions(table.evictions() + part.evictions());
  for (int bucket = 0; bucket < std::min(table.lookups_size(), part.lookups_size()); ++bucket) {
    table.set_lookups(bucket, table.lookups(bucket) + part.lookups(bucket));
  }
  table.set_lookup_seconds(table.lookup_seconds() + part.lookup_seconds());
}

}  // namespace

void DescribeRun(const stored::ModelHeader& header, const Coordinator& coordinator,
                 v1::ModelStatus& status) {
  const Roster& roster = coordinator.roster();
  status.set_name(header.name());
  status.set_run_id(header.run_id());
  status.set_generation(header.generation());
  status.set_step(roster.step());
  status.set_published(header.published());
  *status.mutable_mode() = roster.mode();
  status.set_optimizer(optim::OptimizerName(header.hyperparameters().optimizer()));
  for (const auto& [name, seat] : roster.seats()) {
    if (seat.stored.standing() == stored::Seat::STANDING_ABSENT) continue;
    v1::WorkerStatus& worker = *status.add_workers();
    worker.set_name(name);
    worker.set_pushed(coordinator.round().contains(name));
    worker.set_finished(!seat.working());
    worker.set_lapsed(HasLeases(roster.mode()) && seat.working() && !coordinator.IsLive(seat));
    worker.set_step(seat.stored.step());
    worker.set_turned_away(coordinator.TurnedAwayInARow(name));
  }
  if (!coordinator.round().empty()) status.set_waiting_for(coordinator.DescribeAwaited());
  status.set_finished(coordinator.finished());
  if (roster.last_outcome() != nullptr) *status.mutable_last_outcome() = *roster.last_outcome();
}

void DescribeTensors(const Replica::Summary& own, std::span<const peer::Response> followers,
                     size_t shards, v1::ModelStatus& status) {
  const TensorList& tensors = *own.tensors;
  status.set_tensors(std::ranges::count(tensors.all(), false, &v1::Tensor::removed));
  status.set_parameters(tensors.parameter_elements());
  status.set_memory_bytes(own.memory.total());
  for (const peer::Response& follower : followers) {
    status.set_memory_bytes(status.memory_bytes() + follower.memory_bytes());
  }
  std::vector<uint64_t> bytes = shards > 1 ? ShardBytes(tensors, shards) : std::vector<uint64_t>(1);
  for (int index = 0; index < std::ssize(own.tables); ++index) {
    v1::TableStatus& table = *status.add_tables() = own.tables[index];
    const v1::Tensor& spec = tensors[tensors.tables()[index]];
    table.set_name(spec.name());
    table.set_dim(DimOf(spec));
    table.set_dtype(spec.table().dtype());
    table.set_max_rows(spec.table().max_rows());
    table.set_admit_after(std::max(spec.table().admit_after(), 1U));
    table.set_expire_after(spec.table().expire_after());
    if (shards > 1) table.add_shard_rows(table.rows());
    bytes.front() += table.bytes();
    for (size_t shard = 1; shard <= followers.size(); ++shard) {
      const auto& parts = followers[shard - 1].tables();
      const v1::TableStatus part = index < parts.size() ? parts[index] : v1::TableStatus();
      bytes[shard] += part.bytes();
      table.add_shard_rows(part.rows());
      AddPart(part, table);
    }
  }
  if (shards > 1) status.mutable_shard_bytes()->Add(bytes.begin(), bytes.end());
}

}  // namespace stepwell::server
