#include "client/cli/tables.h"

#include <algorithm>
#include <map>
#include <span>
#include <tuple>
#include <variant>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/time.h"
#include "base/text.h"
#include "proto/lateness.h"

namespace stepwell::cli {
namespace {

// In characters, which UTF-8's continuation bytes are not.
size_t Width(const std::string& text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xc0) != 0x80; });
}

std::string LocalTime(absl::Time time) {
  return absl::FormatTime("%Y-%m-%d %H:%M:%S %Z", time, absl::LocalTimeZone());
}

std::string MemoryInUse(uint64_t reserved, uint64_t limit) {
  return absl::StrCat(FormatBytes(reserved), " used of ", FormatBytes(limit));
}

// The kind, and how many pushes a step needs.
std::string ModeOf(const ModelStatus& model) {
  if (model.published) return "published";
  if (const auto* mode = std::get_if<Elastic>(&model.mode)) {
    return absl::StrCat("elastic(", mode->min_workers, ")");
  }
  if (const auto* mode = std::get_if<Async>(&model.mode)) {
    return absl::StrCat("async(", mode->pushes_per_step, ")");
  }
  return absl::StrCat("sync(", std::get<Sync>(model.mode).workers, ")");
}

// What ModeOf leaves out, with a comma before each.
std::string OptionsOf(const Sync& /*mode*/) { return ""; }

std::string OptionsOf(const Elastic& mode) {
  return absl::StrCat(", grace ", absl::FormatDuration(mode.grace), ", lease ",
                      absl::FormatDuration(mode.lease));
}

std::string OptionsOf(const Async& mode) {
  std::string text;
  if (mode.max_staleness) absl::StrAppend(&text, ", max_staleness ", *mode.max_staleness);
  if (mode.max_ahead) absl::StrAppend(&text, ", max_ahead ", *mode.max_ahead);
  if (mode.staleness_exponent != 0) {
    absl::StrAppend(&text, ", staleness_exponent ", mode.staleness_exponent);
  }
  return absl::StrCat(text, ", lease ", absl::FormatDuration(mode.lease));
}

// In whole units, rounded down: "0 s", "12 min".
std::string Roughly(absl::Duration time) {
  if (time < absl::Minutes(2)) return absl::StrCat(absl::ToInt64Seconds(time), " s");
  if (time < absl::Hours(2)) return absl::StrCat(absl::ToInt64Minutes(time), " min");
  if (time < absl::Hours(48)) return absl::StrCat(absl::ToInt64Hours(time), " h");
  return absl::StrCat(absl::ToInt64Hours(time) / 24, " days");
}

// A model that has only tables is not empty, as "0" would say.
std::string ParametersOf(const ModelStatus& model) {
  return model.parameters == 0 && !model.tables.empty() ? "only tables"
                                                        : WithCommas(model.parameters);
}

bool IsLeftBehind(const WorkerStatus& worker) {
  return worker.turned_away >= kLatePushesToBeLeftBehind && !worker.finished && !worker.lapsed;
}

// Starts with a space, if any worker is left behind.
std::string NoteOfLateWorkers(const ModelStatus& model) {
  const auto first = std::ranges::find_if(model.workers, IsLeftBehind);
  if (first == model.workers.end()) return "";
  const auto others = std::ranges::count_if(model.workers, IsLeftBehind) - 1;
  return absl::StrCat(" (worker ", Quoted(first->name),
                      others > 0 ? absl::StrCat(" and ", others, " more are") : " is",
                      " too late to count)");
}

std::string StateOf(const ModelStatus& model) {
  if (!model.problem.empty()) return model.problem;
  if (model.diverged) return "diverged: pushes are refused until a checkpoint is restored";
  std::string state = model.workers.empty() || model.idle >= absl::Minutes(1) ? "idle" : "running";
  if (model.finished) state = "finished";
  if (model.published) {
    state =
        model.global_step > 0 ? absl::StrCat("at version ", model.global_step) : "no version yet";
  }
  if (!model.waiting_for.empty()) state = "waiting for " + model.waiting_for;
  if (model.unloaded) state += " (unloaded)";
  return state + NoteOfLateWorkers(model);
}

std::string StateOf(const WorkerStatus& worker) {
  if (worker.finished) return "finished";
  if (worker.lapsed) return "lapsed";
  if (IsLeftBehind(worker)) {
    return absl::StrCat("late: its last ", WithCommas(worker.turned_away), " pushes did not count");
  }
  return worker.pushed ? "pushed" : "not pushed";
}

// Unfinished models first, by how lately they stepped. Those that step every second stay in order
// of name.
std::vector<ModelStatus> LiveFirst(std::vector<ModelStatus> models) {
  std::ranges::stable_sort(models, {}, [](const ModelStatus& model) {
    return std::tuple(model.finished || model.workers.empty(), absl::ToInt64Seconds(model.idle));
  });
  return models;
}

// `held` is one model's bytes on each shard, or empty. Starts with a blank line, if there are any.
std::string ShardTable(const std::vector<ShardStatus>& shards, const std::vector<uint64_t>& held) {
  if (shards.empty()) return "";
  std::vector<Row> rows = {{"SHARD", "ADDRESS", "MEMORY", "DISK FREE", "STATE"}};
  if (!held.empty()) rows[0].insert(rows[0].begin() + 2, "HOLDS");
  for (const ShardStatus& shard : shards) {
    const size_t index = rows.size() - 1;
    const bool answered = shard.memory_limit_bytes > 0;
    Row& row = rows.emplace_back(
        Row{std::to_string(index), shard.address,
            answered ? MemoryInUse(shard.memory_reserved_bytes, shard.memory_limit_bytes) : "-",
            answered ? FormatBytes(shard.disk_free_bytes) : "-",
            shard.problem.empty() ? "up" : shard.problem});
    if (!held.empty())
      row.insert(row.begin() + 2, FormatBytes(index < held.size() ? held[index] : 0));
  }
  return "\n" + Align(rows);
}

// The embedding tables of `models`, under the model's name if `qualified`. Starts with a blank
// line, if there are any.
std::string EmbeddingTables(std::span<const ModelStatus> models, bool qualified) {
  std::vector<Row> rows = {{"TABLE", "DIM", "DEVICE", "ROWS", "SIZE", "MEMORY", "CACHE HITS",
                            "DTYPE", "MAX ROWS", "EVICTIONS"}};
  if (qualified) rows[0].insert(rows[0].begin(), "MODEL");
  for (const ModelStatus& model : models) {
    for (const TableStatus& table : model.tables) {
      const std::optional<double> hit_rate = HitRate(table);
      // A lead that has restarted knows only its own part, until every shard is up.
      const std::string bound = table.shard_rows.size() < model.shard_bytes.size() ? ">= " : "";
      Row& row = rows.emplace_back(
          Row{table.name, std::to_string(table.dim), DeviceWord(table.device),
              bound + WithCommas(table.rows), bound + FormatBytes(table.bytes),
              FormatBytes(table.memory_bytes),
              hit_rate ? absl::StrFormat("%.1f%%", 100 * *hit_rate) : "-", RowTypeWord(table.dtype),
              table.max_rows ? WithCommas(*table.max_rows) : "-", WithCommas(table.evictions)});
      if (qualified) row.insert(row.begin(), model.name);
    }
  }
  return rows.size() > 1 ? "\n" + Align(rows) : "";
}

// Whether the status is a standby's, which knows little beyond itself.
bool IsFromStandby(const ReplicationStatus& replication) {
  return !replication.copies.empty() && replication.copies.front().role != CopyRole::kPrimary;
}

// Each shard's copies, by shard, as far as they are known.
std::map<size_t, ReplicationStatus> ReplicationByShard(const ServerStatus& server) {
  std::map<size_t, ReplicationStatus> known;
  for (size_t shard = 0; shard < server.shards.size(); ++shard) {
    if (const auto& replication = server.shards[shard].replication) known[shard] = *replication;
  }
  if (known.empty() && server.replication) known[0] = *server.replication;
  return known;
}

// What an operator should see first of the copies and the backups.
void AddSafetyFacts(const ServerStatus& server, std::vector<Row>& facts) {
  if (server.replication && IsFromStandby(*server.replication)) {
    facts.push_back({"copies", "no primary answers; this is the view of the standby at " +
                                   server.replication->copies.front().address});
  } else if (server.replication) {
    facts.push_back({"copies", absl::StrCat(server.copies, " in sync, of at least ",
                                            server.replication->min_copies)});
  }
  for (const auto& [shard, replication] : ReplicationByShard(server)) {
    if (replication.problem.empty()) continue;
    facts.push_back(
        {"copy problem",
         (server.shards.empty() ? "" : absl::StrCat("shard ", shard, ": ")) + replication.problem});
  }
  if (!server.backup) return;
  const BackupStatus& backup = *server.backup;
  facts.push_back(
      {"last backup", absl::StrCat(backup.last ? Roughly(backup.age) + " ago" : "none yet", ", to ",
                                   backup.destination)});
  const std::string& problem =
      backup.problem.empty() && backup.last ? backup.last->problem : backup.problem;
  if (!problem.empty()) facts.push_back({"backup problem", problem});
}

std::string HashesOf(const CopyStatus& copy) {
  if (copy.mismatches > 0) {
    return absl::StrCat(WithCommas(copy.mismatches), " of ", WithCommas(copy.comparisons),
                        " MISMATCHED");
  }
  return copy.comparisons > 0 ? WithCommas(copy.comparisons) + " matched" : "-";
}

// Starts with a blank line, if the servers have an arbiter.
std::string CopyTable(const ServerStatus& server) {
  std::vector<Row> rows = {{"COPY", "ROLE", "TERM", "LAG", "HASHES"}};
  if (!server.shards.empty()) rows[0].insert(rows[0].begin(), "SHARD");
  for (const auto& [shard, replication] : ReplicationByShard(server)) {
    for (const CopyStatus& copy : replication.copies) {
      const bool has_lag = IsFromStandby(replication) ? &copy == &replication.copies.front()
                                                      : copy.role != CopyRole::kPrimary;
      Row& row = rows.emplace_back(
          Row{copy.address, RoleWords(copy.role), std::to_string(replication.term),
              has_lag ? absl::StrFormat("%.1f s", absl::ToDoubleSeconds(copy.lag)) : "-",
              HashesOf(copy)});
      if (!server.shards.empty()) row.insert(row.begin(), std::to_string(shard));
    }
  }
  return rows.size() > 1 ? "\n" + Align(rows) : "";
}

// The first few, each with its step.
std::string ModelsOf(const BackupInfo& backup) {
  constexpr size_t kMostShown = 3;
  std::vector<std::string> shown;
  for (const auto& [name, step] : backup.models) {
    if (shown.size() < kMostShown) shown.push_back(absl::StrCat(Quoted(name), " at ", step));
  }
  const size_t others = backup.models.size() - shown.size();
  if (others > 0) shown.push_back(absl::StrCat("and ", others, " more"));
  return shown.empty() ? "-" : absl::StrJoin(shown, ", ");
}

}  // namespace

std::string Shown(const std::string& text) { return IsPrintable(text) ? text : Quoted(text); }

std::string Align(const std::vector<Row>& rows) {
  std::vector<size_t> widths(rows.front().size());
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], Width(Shown(row[i])));
  }
  std::string text;
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string cell = Shown(row[i]);
      text += cell;
      text += i + 1 < row.size() ? std::string(widths[i] - Width(cell) + 2, ' ') : "\n";
    }
  }
  return text;
}

std::string WithCommas(uint64_t number) {
  std::string digits = std::to_string(number);
  for (size_t end = digits.size(); end > 3; end -= 3) digits.insert(end - 3, 1, ',');
  return digits;
}

std::optional<double> HitRate(const TableStatus& table) {
  const double reads = table.cache_hits + table.cache_misses;
  return reads > 0 ? std::optional(table.cache_hits / reads) : std::nullopt;
}

std::string ServerTable(const std::string& address, const ServerStatus& server) {
  std::vector<Row> facts = {
      {"server", absl::StrCat(address, " (version ", server.version, ", ", server.simd, ")")},
      {"durability", server.durability}};
  if (server.shards.empty()) {
    facts.push_back(
        {"memory", MemoryInUse(server.memory_reserved_bytes, server.memory_limit_bytes)});
    facts.push_back({"disk", FormatBytes(server.disk_free_bytes) + " free"});
  }
  if (!server.storage_error.empty()) facts.push_back({"storage error", server.storage_error});
  AddSafetyFacts(server, facts);
  const std::string servers = Align(facts) + ShardTable(server.shards, {}) + CopyTable(server);
  if (server.models.empty()) {
    if (server.replication && IsFromStandby(*server.replication)) {
      return servers + "\nonly a primary lists the models\n";
    }
    const bool known = server.shards.empty() || server.shards.front().problem.empty();
    return servers + (known ? "\nno models\n" : "\nonly shard 0 knows the models\n");
  }

  const std::vector<ModelStatus> models = LiveFirst(server.models);
  std::vector<Row> rows = {
      {"MODEL", "STEP", "MODE", "OPTIMIZER", "PARAMETERS", "MEMORY", "IDLE", "STATE"}};
  for (const ModelStatus& model : models) {
    rows.push_back({model.name, std::to_string(model.global_step), ModeOf(model), model.optimizer,
                    ParametersOf(model), FormatBytes(model.memory_bytes), Roughly(model.idle),
                    StateOf(model)});
  }
  return servers + "\n" + Align(rows) + EmbeddingTables(models, true);
}

std::string ModelTable(const ModelStatus& model, const std::vector<ShardStatus>& shards) {
  const std::string step = model.published ? "version" : "step";
  const std::string options =
      model.published ? ""
                      : std::visit([](const auto& mode) { return OptionsOf(mode); }, model.mode);
  std::vector<Row> facts = {{"model", model.name},
                            {"state", StateOf(model)},
                            {step, std::to_string(model.global_step)},
                            {"idle", Roughly(model.idle)},
                            {"generation", std::to_string(model.generation)},
                            {"mode", ModeOf(model) + options},
                            {"optimizer", model.optimizer},
                            {"tensors", WithCommas(model.tensors)},
                            {"parameters", ParametersOf(model)},
                            {"memory", FormatBytes(model.memory_bytes)},
                            {"snapshot", absl::StrCat(step, " ", model.snapshot_step)},
                            {"journal", FormatBytes(model.journal_bytes)}};
  if (!model.run_id.empty()) facts.insert(facts.begin() + 1, Row{"run", model.run_id});
  if (model.last_step) {
    if (std::holds_alternative<Async>(model.mode)) {
      facts.push_back({"staleness", std::to_string(model.last_step->staleness)});
    }
    if (const auto& scale = model.last_step->lr_scale) {
      facts.push_back({"lr scale", absl::StrFormat("%g", *scale)});
    }
    if (!model.last_step->contributors.empty()) {  // A copy does not know its last step's.
      facts.push_back({"gradient norm", absl::StrFormat("%g", model.last_step->grad_norm)});
    }
    for (const auto& [name, value] : model.last_step->scalars) {
      facts.push_back({name, absl::StrFormat("%g", value)});
    }
  }
  std::string summary =
      Align(facts) + EmbeddingTables({&model, 1}, false) + ShardTable(shards, model.shard_bytes);
  if (model.workers.empty()) return summary;

  std::vector<Row> workers = {{"WORKER", "STEP", "STATE"}};
  for (const WorkerStatus& worker : model.workers) {
    workers.push_back({worker.name, std::to_string(worker.global_step), StateOf(worker)});
  }
  return summary + "\n" + Align(workers);
}

std::string CheckpointTable(const std::vector<CheckpointInfo>& checkpoints) {
  if (checkpoints.empty()) return "no checkpoints\n";
  std::vector<Row> rows = {{"NAME", "STEP", "CREATED", "SIZE", "KIND"}};
  for (const CheckpointInfo& checkpoint : checkpoints) {
    rows.push_back({checkpoint.name, std::to_string(checkpoint.global_step),
                    LocalTime(checkpoint.created), FormatBytes(checkpoint.bytes),
                    checkpoint.automatic ? "automatic" : "named"});
  }
  return Align(rows);
}

std::string BackupTable(const std::vector<BackupInfo>& backups) {
  if (backups.empty()) return "no backups\n";
  std::vector<Row> rows = {{"NAME", "CREATED", "SHARDS", "SIZE", "NEW", "MODELS", "STATE"}};
  for (const BackupInfo& backup : backups) {
    rows.push_back({backup.name, LocalTime(backup.created), std::to_string(backup.shards),
                    FormatBytes(backup.bytes), FormatBytes(backup.uploaded_bytes), ModelsOf(backup),
                    backup.problem.empty() ? "whole" : backup.problem});
  }
  return Align(rows);
}

}  // namespace stepwell::cli
