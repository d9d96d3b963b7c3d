#include "client/cli/tables.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/time.h"
#include "base/text.h"

namespace stepwell::cli {
namespace {

using Row = std::vector<std::string>;

// In characters, which UTF-8's continuation bytes are not.
size_t Width(const std::string& text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xc0) != 0x80; });
}

// Text that came from users must not be able to steer the terminal.
std::string Shown(const std::string& text) { return IsPrintable(text) ? text : Quoted(text); }

// The rows, which are all of one length, with their columns aligned.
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

// "203,530".
std::string WithCommas(uint64_t number) {
  std::string digits = std::to_string(number);
  for (size_t end = digits.size(); end > 3; end -= 3) digits.insert(end - 3, 1, ',');
  return digits;
}

std::string ModeOf(const ModelStatus& model) {
  return absl::StrCat("sync(", std::get<Sync>(model.mode).workers, ")");
}

std::string StateOf(const ModelStatus& model) {
  std::string state = model.finished ? "finished" : "running";
  if (!model.waiting_for.empty()) state = "waiting for " + model.waiting_for;
  return model.diverged ? state + " (diverged)" : state;
}

std::string StateOf(const WorkerStatus& worker) {
  if (worker.finished) return "finished";
  return worker.pushed ? "pushed" : "not pushed";
}

}  // namespace

std::string ServerTable(const std::string& address, const ServerStatus& server) {
  std::vector<Row> facts = {
      {"server", absl::StrCat(address, " (version ", server.version, ", ", server.simd, ")")},
      {"durability", server.durability},
      {"memory", absl::StrCat(FormatBytes(server.memory_reserved_bytes), " of ",
                              FormatBytes(server.memory_limit_bytes))},
      {"disk", FormatBytes(server.disk_free_bytes) + " free"}};
  if (!server.storage_error.empty()) facts.push_back({"storage error", server.storage_error});
  if (server.models.empty()) return Align(facts) + "\nno models\n";

  std::vector<Row> models = {
      {"MODEL", "STEP", "MODE", "OPTIMIZER", "PARAMETERS", "MEMORY", "STATE"}};
  for (const ModelStatus& model : server.models) {
    models.push_back({model.name, std::to_string(model.global_step), ModeOf(model), model.optimizer,
                      WithCommas(model.parameters), FormatBytes(model.memory_bytes),
                      StateOf(model)});
  }
  return Align(facts) + "\n" + Align(models);
}

std::string ModelTable(const ModelStatus& model) {
  std::vector<Row> facts = {{"model", model.name},
                            {"state", StateOf(model)},
                            {"step", std::to_string(model.global_step)},
                            {"generation", std::to_string(model.generation)},
                            {"mode", ModeOf(model)},
                            {"optimizer", model.optimizer},
                            {"tensors", WithCommas(model.tensors)},
                            {"parameters", WithCommas(model.parameters)},
                            {"memory", FormatBytes(model.memory_bytes)},
                            {"snapshot", absl::StrCat("step ", model.snapshot_step)},
                            {"journal", FormatBytes(model.journal_bytes)}};
  if (!model.run_id.empty()) facts.insert(facts.begin() + 1, Row{"run", model.run_id});
  if (model.last_step) {
    facts.push_back({"gradient norm", absl::StrFormat("%g", model.last_step->grad_norm)});
    for (const auto& [name, value] : model.last_step->scalars) {
      facts.push_back({name, absl::StrFormat("%g", value)});
    }
  }
  if (model.workers.empty()) return Align(facts);

  std::vector<Row> workers = {{"WORKER", "STEP", "STATE"}};
  for (const WorkerStatus& worker : model.workers) {
    workers.push_back({worker.name, std::to_string(worker.global_step), StateOf(worker)});
  }
  return Align(facts) + "\n" + Align(workers);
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
