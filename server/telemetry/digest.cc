#include "server/telemetry/digest.h"

#include <algorithm>
#include <functional>
#include <set>
#include <tuple>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"

namespace stepwell::server {

std::array<std::pair<const char*, uint64_t>, 6> MemoryByPurpose(const Overview& overview) {
  ModelMemory sum;
  const auto add = [&](const ModelMemory& memory) {
    sum.parameters += memory.parameters;
    sum.optimizer_state += memory.optimizer_state;
    sum.gradient += memory.gradient;
    sum.tables += memory.tables;
  };
  for (const ModelOverview& model : overview.models) add(model.memory);
  for (const PartOverview& part : overview.parts) add(part.memory);
  // The figures were read one after another, so they may not quite add up.
  const uint64_t known = sum.total() + overview.shared_memory_bytes;
  const uint64_t reserved = std::max(overview.server.memory_reserved_bytes(), known);
  return {{{"parameters", sum.parameters},
           {"optimizer_state", sum.optimizer_state},
           {"gradients", sum.gradient},
           {"tables", sum.tables},
           {"shared_memory", overview.shared_memory_bytes},
           {"in_flight", reserved - known}}};
}

size_t KeepModels(Overview& overview, const std::string& prefix, size_t most) {
  auto& models = overview.models;
  std::erase_if(models, [&](const auto& each) { return !each.status.name().starts_with(prefix); });
  std::ranges::stable_sort(models, std::greater(), [](const ModelOverview& model) {
    const bool working = !model.status.finished() && model.status.workers_size() > 0;
    const int64_t idle_minutes = working ? absl::ToInt64Minutes(model.idle) : 0;
    const bool broken = !model.status.problem().empty();
    return std::tuple(broken, working, -idle_minutes, model.status.generation());
  });

  // Parts come oldest first. A name has two for a moment, if its model is deleted and made again.
  auto& parts = overview.parts;
  std::ranges::reverse(parts);
  std::set<std::string> seen;
  std::erase_if(parts, [&](const PartOverview& part) {
    return !part.model.starts_with(prefix) || !seen.insert(part.model).second;
  });

  const size_t covered = models.size() + parts.size();
  models.resize(std::min(models.size(), most));
  parts.resize(std::min(parts.size(), most));
  return covered - models.size() - parts.size();
}

bool IsQuarantined(const v1::ModelStatus& model) {
  return model.unloaded() && !model.problem().empty();
}

bool IsAwaited(const ModelOverview& model, const v1::WorkerStatus& worker) {
  return !model.forming && !model.status.waiting_for().empty() && !worker.pushed() &&
         !worker.finished() && !worker.lapsed();
}

uint64_t AbsentWorkers(const v1::ModelStatus& model) {
  const v1::Mode& mode = model.mode();
  const uint64_t present = model.workers_size();
  const uint64_t wanted = std::max(
      {mode.sync().workers(), mode.elastic().min_workers(), mode.asynchronous().pushes_per_step()});
  return std::max(wanted, present) - present;
}

std::string RoleLabel(v1::ReplicationStatus::Role role) {
  return absl::AsciiStrToLower(absl::StripPrefix(v1::ReplicationStatus::Role_Name(role), "ROLE_"));
}

bool IsStandby(const Overview& overview) {
  const auto& copies = overview.server.replication().copies();
  return !copies.empty() && copies[0].role() != v1::ReplicationStatus::ROLE_PRIMARY;
}

bool TakesBackups(const Overview& overview) {
  return overview.server.has_backup() && overview.shard == 0 && !IsStandby(overview);
}

std::string DtypeLabel(const v1::TableStatus& table) {
  return absl::AsciiStrToLower(absl::StripPrefix(v1::DType_Name(table.dtype()), "DTYPE_"));
}

LookupTimings LookupTimingsOf(const v1::TableStatus& table) {
  LookupTimings timings;
  const size_t known = std::min<size_t>(table.lookups_size(), timings.counts.size());
  std::copy_n(table.lookups().begin(), known, timings.counts.begin());
  timings.sum = table.lookup_seconds();
  return timings;
}

}  // namespace stepwell::server
