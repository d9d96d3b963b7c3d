#include "client/cpp/messages.h"

#include <algorithm>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/cpp/optimizer_messages.h"
#include "client/cpp/pacing_messages.h"
#include "client/cpp/table_messages.h"

namespace stepwell {
inline namespace client {
namespace {

void SetClip(const ClipValue& from, v1::Clip& to) { to.set_value(from.limit); }

void SetClip(const ClipNorm& from, v1::Clip& to) {
  if (from.per_tensor) {
    to.set_tensor_norm(from.max_norm);
  } else {
    to.set_norm(from.max_norm);
  }
}

// `to` is a v1::Group or a v1::Override.
absl::Status SetGroup(const Group& group, auto& to) {
  SetOptimizer(group.optimizer, *to.mutable_optimizer());
  for (const std::string& param : group.params) {
    RETURN_IF_ERROR(CheckName("parameter", param));
    to.add_params(param);
  }
  return absl::OkStatus();
}

bool HasRate(const Group& group) {
  return std::visit([](const auto& kind) { return kind.lr.given(); }, group.optimizer);
}

// Rewrites `change` to set each option by name instead of replacing the optimizer, so that it
// leaves the learning rate as it is.
void KeepRate(v1::Override& change) {
  const v1::Optimizer& optimizer = change.optimizer();
  const google::protobuf::Message& kind = v1::Optimizer::GetReflection()->GetMessage(
      optimizer, v1::Optimizer::GetDescriptor()->FindFieldByNumber(optimizer.kind_case()));
  const google::protobuf::Reflection& reflection = *kind.GetReflection();
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  reflection.ListFields(kind, &fields);
  for (const google::protobuf::FieldDescriptor* field : fields) {
    const bool flag = field->type() == google::protobuf::FieldDescriptor::TYPE_BOOL;
    (*change.mutable_options())[std::string(field->name())] =
        flag ? static_cast<double>(reflection.GetBool(kind, field))
             : reflection.GetDouble(kind, field);
  }
  change.clear_optimizer();
}

ModelStatus DescribeModel(const v1::ModelStatus& from) {
  ModelStatus model = {.name = from.name(),
                       .run_id = from.run_id(),
                       .generation = from.generation(),
                       .global_step = from.step(),
                       .mode = FromMessage(from.mode()),
                       .optimizer = from.optimizer(),
                       .tensors = from.tensors(),
                       .parameters = from.parameters(),
                       .memory_bytes = from.memory_bytes(),
                       .waiting_for = from.waiting_for(),
                       .finished = from.finished(),
                       .diverged = from.diverged(),
                       .snapshot_step = from.snapshot_step(),
                       .journal_bytes = from.journal_bytes(),
                       .shard_bytes = {from.shard_bytes().begin(), from.shard_bytes().end()},
                       .problem = from.problem(),
                       .unloaded = from.unloaded(),
                       .idle = absl::Seconds(from.idle_seconds()),
                       .published = from.published()};
  for (const v1::TableStatus& table : from.tables()) model.tables.push_back(FromMessage(table));
  for (const v1::WorkerStatus& worker : from.workers()) {
    model.workers.push_back({.name = worker.name(),
                             .pushed = worker.pushed(),
                             .finished = worker.finished(),
                             .global_step = worker.step(),
                             .lapsed = worker.lapsed(),
                             .turned_away = worker.turned_away()});
  }
  if (from.has_last_outcome()) model.last_step = FromMessage(from.last_outcome());
  return model;
}

CopyRole RoleOf(const v1::ReplicationStatus::Copy& copy) {
  if (copy.role() == v1::ReplicationStatus::ROLE_PRIMARY) return CopyRole::kPrimary;
  return copy.role() == v1::ReplicationStatus::ROLE_IN_SYNC ? CopyRole::kInSync
                                                            : CopyRole::kCatchingUp;
}

// `owner` is a v1::GetStatusResponse or a v1::ShardStatus.
std::optional<ReplicationStatus> ReplicationOf(const auto& owner) {
  if (!owner.has_replication()) return std::nullopt;
  const v1::ReplicationStatus& from = owner.replication();
  ReplicationStatus replication = {
      .term = from.term(), .min_copies = from.min_copies(), .problem = from.problem()};
  for (const v1::ReplicationStatus::Copy& copy : from.copies()) {
    replication.copies.push_back({.address = copy.address(),
                                  .role = RoleOf(copy),
                                  .lag = absl::Seconds(copy.lag_seconds()),
                                  .comparisons = copy.comparisons(),
                                  .mismatches = copy.mismatches()});
  }
  return replication;
}

BackupStatus DescribeBackups(const v1::BackupStatus& from) {
  return {.destination = from.destination(),
          .last = from.has_last() ? std::optional(FromMessage(from.last())) : std::nullopt,
          .age = absl::Seconds(from.age_seconds()),
          .interval = absl::Seconds(from.interval_seconds()),
          .problem = from.problem()};
}

}  // namespace

absl::Status CheckName(const char* what, const std::string& name) {
  if (IsPrintable(name)) return absl::OkStatus();
  return InvalidArgument("the ", what, " name ", Quoted(name),
                         " is not text; use UTF-8 without control characters");
}

v1::DType GradientType(Wire wire) {
  return wire == Wire::kInt8 ? v1::DTYPE_Q8 : ParameterType(wire);
}

v1::DType ParameterType(Wire wire) {
  if (wire == Wire::kF32) return v1::DTYPE_F32;
  return wire == Wire::kF16 ? v1::DTYPE_F16 : v1::DTYPE_BF16;
}

absl::StatusOr<v1::Hyperparameters> HyperparametersOf(const OpenOptions& options) {
  v1::Hyperparameters message;
  if (options.optimizer) SetOptimizer(*options.optimizer, *message.mutable_optimizer());
  for (const Group& group : options.groups) {
    v1::Group& added = *message.add_groups();
    RETURN_IF_ERROR(SetGroup(group, added));
    if (HasRate(group)) continue;
    if (!options.optimizer) {
      return InvalidArgument("a group has no lr; give it one, or give the model's optimizer too");
    }
    if (group.optimizer.index() == options.optimizer->index()) {
      added.mutable_optimizer()->set_lr(message.optimizer().lr());
    }
  }
  RETURN_IF_ERROR(AddTableGroups(options.tables, *message.mutable_groups()));
  if (options.clip) {
    std::visit([&](const auto& kind) { SetClip(kind, *message.mutable_clip()); }, *options.clip);
  }
  if (options.schedule) *message.mutable_schedule() = ToMessage(*options.schedule);
  return message;
}

absl::Status AddTableGroups(const Tables& tables,
                            google::protobuf::RepeatedPtrField<v1::Group>& groups) {
  for (const auto& [name, table] : tables) {
    if (table.optimizer) RETURN_IF_ERROR(SetGroup({{name}, *table.optimizer}, *groups.Add()));
  }
  return absl::OkStatus();
}

void RemoveFromGroups(const std::string& name, v1::Hyperparameters& hyperparameters) {
  auto& groups = *hyperparameters.mutable_groups();
  for (auto group = groups.begin(); group != groups.end(); ++group) {
    auto& names = *group->mutable_params();
    const auto found = std::find(names.begin(), names.end(), name);
    if (found == names.end()) continue;
    names.erase(found);
    if (names.empty()) groups.erase(group);
    return;
  }
}

absl::StatusOr<std::vector<v1::Override>> OverridesOf(const StepOptions& options) {
  std::vector<v1::Override> overrides;
  if (options.lr) (*overrides.emplace_back().mutable_options())["lr"] = *options.lr;
  for (const Group& group : options.groups) {
    // An override that names nothing would be for every parameter.
    if (group.params.empty()) continue;
    RETURN_IF_ERROR(SetGroup(group, overrides.emplace_back()));
    if (!HasRate(group)) KeepRate(overrides.back());
  }
  return overrides;
}

Reply FromMessage(const v1::Outcome& outcome) {
  Reply reply = {.global_step = outcome.step(),
                 .applied = outcome.applied(),
                 .contributors = {outcome.contributors().begin(), outcome.contributors().end()},
                 .staleness = outcome.staleness(),
                 .grad_norm = outcome.grad_norm(),
                 .vetoed = outcome.vetoed()};
  for (const auto& scalar : outcome.scalars()) reply.scalars.emplace(scalar.first, scalar.second);
  if (outcome.has_lr_scale()) reply.lr_scale = outcome.lr_scale();
  return reply;
}

CheckpointInfo FromMessage(const v1::Checkpoint& checkpoint) {
  return {.name = checkpoint.name(),
          .global_step = checkpoint.step(),
          .created = absl::FromUnixMicros(checkpoint.created_unix_micros()),
          .bytes = checkpoint.bytes(),
          .automatic = checkpoint.automatic()};
}

BackupInfo FromMessage(const v1::Backup& backup) {
  BackupInfo info = {.name = backup.name(),
                     .series = backup.series(),
                     .created = absl::FromUnixMicros(backup.created_unix_micros()),
                     .shards = backup.shards(),
                     .bytes = backup.bytes(),
                     .uploaded_bytes = backup.uploaded_bytes(),
                     .problem = backup.problem()};
  for (const v1::Backup::Model& model : backup.models()) info.models[model.name()] = model.step();
  return info;
}

ServerStatus FromMessage(const v1::GetStatusResponse& status) {
  ServerStatus server = {.version = status.version(),
                         .durability = status.durability(),
                         .simd = status.simd(),
                         .memory_limit_bytes = status.memory_limit_bytes(),
                         .memory_reserved_bytes = status.memory_reserved_bytes(),
                         .disk_free_bytes = status.disk_free_bytes(),
                         .storage_error = status.storage_error(),
                         .replication = ReplicationOf(status)};
  // A server of release 0.1 does not report its copies.
  if (status.has_replication() || status.copies() > 0) server.copies = status.copies();
  if (status.has_backup()) server.backup = DescribeBackups(status.backup());
  for (const v1::ModelStatus& model : status.models()) {
    server.models.push_back(DescribeModel(model));
  }
  for (const v1::ShardStatus& shard : status.shards()) {
    server.shards.push_back({.address = shard.address(),
                             .problem = shard.problem(),
                             .memory_limit_bytes = shard.memory_limit_bytes(),
                             .memory_reserved_bytes = shard.memory_reserved_bytes(),
                             .disk_free_bytes = shard.disk_free_bytes(),
                             .replication = ReplicationOf(shard)});
  }
  return server;
}

}  // namespace client
}  // namespace stepwell
