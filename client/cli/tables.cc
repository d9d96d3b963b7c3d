#include "client/cli/tables.h"

#include <algorithm>
#include <span>
#include <variant>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/time.h"
#include "base/text.h"

namespace stepwell::cli {
namespace {

// In characters, which UTF-8's continuation bytes are not.
size_t Width(const std::string& text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xc0) != 0x80; });
}

// Text that came from users must not be able to steer the terminal.
std::string Shown(const std::string& text) { return IsPrintable(text) ? text : Quoted(text); }

std::string MemoryInUse(uint64_t reserved, uint64_t limit) {
  return absl::StrCat(FormatBytes(reserved), " of ", FormatBytes(limit));
}

// The kind, and how many pushes a step needs.
std::string ModeOf(const ModelStatus& model) {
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

std::string StateOf(const ModelStatus& model) {
  if (!model.problem.empty()) return model.problem;
  std::string state = model.finished ? "finished" : "running";
  if (!model.waiting_for.empty()) state = "waiting for " + model.waiting_for;
  if (model.unloaded) state += " (unloaded)";
  return model.diverged ? state + " (diverged)" : state;
}

std::string StateOf(const WorkerStatus& worker) {
  if (worker.finished) return "finished";
  if (worker.lapsed) return "lapsed";
  return worker.pushed ? "pushed" : "not pushed";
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
  std::vector<Row> rows = {{"TABLE", "DIM", "DEVICE", "ROWS", "SIZE", "MEMORY", "CACHE HITS"}};
  if (qualified) rows[0].insert(rows[0].begin(), "MODEL");
  for (const ModelStatus& model : models) {
    for (const TableStatus& table : model.tables) {
      const double reads = table.cache_hits + table.cache_misses;
      Row& row = rows.emplace_back(
          Row{table.name, std::to_string(table.dim), DeviceWord(table.device),
              WithCommas(table.rows), FormatBytes(table.bytes), FormatBytes(table.memory_bytes),
              reads > 0 ? absl::StrFormat("%.1f%%", 100.0 * table.cache_hits / reads) : "-"});
      if (qualified) row.insert(row.begin(), model.name);
    }
  }
  return rows.size() > 1 ? "\n" + Align(rows) : "";
}

}  // namespace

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
  const std::string servers = Align(facts) + ShardTable(server.shards, {});
  if (server.models.empty()) {
    const bool known = server.shards.empty() || server.shards.front().problem.empty();
    return servers + (known ? "\nno models\n" : "\nonly shard 0 knows the models\n");
  }

  std::vector<Row> models = {
      {"MODEL", "STEP", "MODE", "OPTIMIZER", "PARAMETERS", "MEMORY", "STATE"}};
  for (const ModelStatus& model : server.models) {
    models.push_back({model.name, std::to_string(model.global_step), ModeOf(model), model.optimizer,
                      WithCommas(model.parameters), FormatBytes(model.memory_bytes),
                      StateOf(model)});
  }
  return servers + "\n" + Align(models) + EmbeddingTables(server.models, true);
}

std::string ModelTable(const ModelStatus& model, const std::vector<ShardStatus>& shards) {
  const std::string options =
      std::visit([](const auto& mode) { return OptionsOf(mode); }, model.mode);
  std::vector<Row> facts = {{"model", model.name},
                            {"state", StateOf(model)},
                            {"step", std::to_string(model.global_step)},
                            {"generation", std::to_string(model.generation)},
                            {"mode", ModeOf(model) + options},
                            {"optimizer", model.optimizer},
                            {"tensors", WithCommas(model.tensors)},
                            {"parameters", WithCommas(model.parameters)},
                            {"memory", FormatBytes(model.memory_bytes)},
                            {"snapshot", absl::StrCat("step ", model.snapshot_step)},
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
    rows.push_back(
        {checkpoint.name, std::to_string(checkpoint.global_step),
         absl::FormatTime("%Y-%m-%d %H:%M:%S %Z", checkpoint.created, absl::LocalTimeZone()),
         FormatBytes(checkpoint.bytes), checkpoint.automatic ? "automatic" : "named"});
  }
  return Align(rows);
}

}  // namespace stepwell::cli
