#include "client/cli/json.h"

#include <nlohmann/json.hpp>
#include <optional>
#include <variant>

#include "absl/strings/str_replace.h"
#include "absl/time/time.h"
#include "client/cli/tables.h"

namespace stepwell::cli {
namespace {

using Json = nlohmann::ordered_json;

std::string Dump(const Json& json) {
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

template <typename T>
Json OrNull(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

Json ToJson(const Sync& mode) { return {{"kind", "sync"}, {"workers", mode.workers}}; }

Json ToJson(const Elastic& mode) {
  return {{"kind", "elastic"},
          {"min_workers", mode.min_workers},
          {"grace", absl::ToDoubleSeconds(mode.grace)},
          {"lease", absl::ToDoubleSeconds(mode.lease)}};
}

Json ToJson(const Async& mode) {
  return {{"kind", "async"},
          {"max_staleness", OrNull(mode.max_staleness)},
          {"max_ahead", OrNull(mode.max_ahead)},
          {"pushes_per_step", mode.pushes_per_step},
          {"staleness_exponent", mode.staleness_exponent},
          {"lease", absl::ToDoubleSeconds(mode.lease)}};
}

Json ToJson(const Reply& step) {
  return {{"global_step", step.global_step}, {"contributors", step.contributors},
          {"staleness", step.staleness},     {"lr_scale", OrNull(step.lr_scale)},
          {"grad_norm", step.grad_norm},     {"scalars", step.scalars}};
}

Json ToJson(const WorkerStatus& worker) {
  return {{"name", worker.name},     {"global_step", worker.global_step},
          {"pushed", worker.pushed}, {"finished", worker.finished},
          {"lapsed", worker.lapsed}, {"turned_away", worker.turned_away}};
}

Json ToJson(const CheckpointInfo& checkpoint) {
  return {{"name", checkpoint.name},
          {"global_step", checkpoint.global_step},
          {"created", absl::FormatTime(checkpoint.created, absl::UTCTimeZone())},
          {"bytes", checkpoint.bytes},
          {"automatic", checkpoint.automatic}};
}

Json ToJson(const ReplicationStatus& replication) {
  Json copies = Json::array();
  for (const CopyStatus& copy : replication.copies) {
    copies.push_back({{"address", copy.address},
                      {"role", absl::StrReplaceAll(RoleWords(copy.role), {{" ", "_"}})},
                      {"lag", absl::ToDoubleSeconds(copy.lag)},
                      {"comparisons", copy.comparisons},
                      {"mismatches", copy.mismatches}});
  }
  return {{"term", replication.term},
          {"min_copies", replication.min_copies},
          {"problem", replication.problem},
          {"copies", copies}};
}

Json ToJson(const BackupInfo& backup) {
  Json models = Json::array();
  for (const auto& [name, step] : backup.models)
    models.push_back({{"name", name}, {"global_step", step}});
  return {{"name", backup.name},
          {"series", backup.series},
          {"created", absl::FormatTime(backup.created, absl::UTCTimeZone())},
          {"shards", backup.shards},
          {"bytes", backup.bytes},
          {"uploaded_bytes", backup.uploaded_bytes},
          {"problem", backup.problem},
          {"models", models}};
}

Json ToJson(const BackupStatus& backup) {
  return {{"destination", backup.destination},
          {"interval", absl::ToDoubleSeconds(backup.interval)},
          {"age", absl::ToDoubleSeconds(backup.age)},
          {"problem", backup.problem},
          {"last", backup.last ? ToJson(*backup.last) : Json()}};
}

Json ToJson(const ShardStatus& shard) {
  return {{"address", shard.address},
          {"problem", shard.problem},
          {"memory_limit_bytes", shard.memory_limit_bytes},
          {"memory_reserved_bytes", shard.memory_reserved_bytes},
          {"disk_free_bytes", shard.disk_free_bytes},
          {"replication", shard.replication ? ToJson(*shard.replication) : Json()}};
}

Json ToJson(const TableStatus& table) {
  return {{"name", table.name},
          {"dim", table.dim},
          {"device", DeviceWord(table.device)},
          {"rows", table.rows},
          {"bytes", table.bytes},
          {"memory_bytes", table.memory_bytes},
          {"cache_hits", table.cache_hits},
          {"cache_misses", table.cache_misses},
          {"hit_rate", OrNull(HitRate(table))},
          {"shard_rows", table.shard_rows},
          {"dtype", RowTypeWord(table.dtype)},
          {"max_rows", OrNull(table.max_rows)},
          {"evictions", table.evictions},
          {"admit_after", table.admit_after},
          {"expire_after", OrNull(table.expire_after)},
          {"earliest_since", table.earliest_since}};
}

Json ToJson(const ModelStatus& model) {
  Json tables = Json::array();
  for (const TableStatus& table : model.tables) tables.push_back(ToJson(table));
  Json workers = Json::array();
  for (const WorkerStatus& worker : model.workers) workers.push_back(ToJson(worker));
  return {{"name", model.name},
          {"run_id", model.run_id},
          {"generation", model.generation},
          {"global_step", model.global_step},
          {"published", model.published},
          {"mode", model.published
                       ? Json({{"kind", "published"}})
                       : std::visit([](const auto& mode) { return ToJson(mode); }, model.mode)},
          {"optimizer", model.optimizer},
          {"tensors", model.tensors},
          {"parameters", model.parameters},
          {"memory_bytes", model.memory_bytes},
          {"waiting_for", model.waiting_for},
          {"finished", model.finished},
          {"diverged", model.diverged},
          {"snapshot_step", model.snapshot_step},
          {"journal_bytes", model.journal_bytes},
          {"shard_bytes", model.shard_bytes},
          {"problem", model.problem},
          {"unloaded", model.unloaded},
          {"idle", absl::ToDoubleSeconds(model.idle)},
          {"tables", tables},
          {"last_step", model.last_step ? ToJson(*model.last_step) : Json()},
          {"workers", workers}};
}

}  // namespace

std::string ServerJson(const ServerStatus& server) {
  Json models = Json::array();
  for (const ModelStatus& model : server.models) models.push_back(ToJson(model));
  Json shards = Json::array();
  for (const ShardStatus& shard : server.shards) shards.push_back(ToJson(shard));
  return Dump({{"version", server.version},
               {"durability", server.durability},
               {"simd", server.simd},
               {"memory_limit_bytes", server.memory_limit_bytes},
               {"memory_reserved_bytes", server.memory_reserved_bytes},
               {"disk_free_bytes", server.disk_free_bytes},
               {"storage_error", server.storage_error},
               {"copies", server.copies},
               {"replication", server.replication ? ToJson(*server.replication) : Json()},
               {"backup", server.backup ? ToJson(*server.backup) : Json()},
               {"shards", shards},
               {"models", models}});
}

std::string CheckpointJson(const std::vector<CheckpointInfo>& checkpoints) {
  Json list = Json::array();
  for (const CheckpointInfo& checkpoint : checkpoints) list.push_back(ToJson(checkpoint));
  return Dump(list);
}

std::string BackupJson(const std::vector<BackupInfo>& backups) {
  Json list = Json::array();
  for (const BackupInfo& backup : backups) list.push_back(ToJson(backup));
  return Dump(list);
}

}  // namespace stepwell::cli
