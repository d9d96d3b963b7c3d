#include "server/telemetry/page_data.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <numeric>
#include <tuple>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "server/telemetry/digest.h"

namespace stepwell::server {
namespace {

using Json = nlohmann::json;

// JSON has no NaN or infinity, and those are the losses that matter most.
Json AnyNumber(double value) {
  return std::isfinite(value) ? Json(value) : Json(absl::StrCat(value));
}

const char* WorkerState(const ModelOverview& model, const v1::WorkerStatus& worker) {
  if (model.forming) return "joined";
  if (worker.finished()) return "finished";
  if (worker.lapsed()) return "lapsed";
  if (worker.pushed()) return "pushed";
  return IsAwaited(model, worker) ? "awaited" : "working";
}

Json WorkersData(const ModelOverview& model, const Activity& activity) {
  std::map<std::string, double> shares;
  for (const auto& straggler : activity.Stragglers())
    shares[straggler.name] = straggler.recent_share;
  const auto& workers = model.status.workers();
  std::vector<int> shown(workers.size());
  std::iota(shown.begin(), shown.end(), 0);
  // In a healthy job most workers are awaited for a moment, which says nothing about them.
  const bool held_up = model.waiting > absl::Seconds(1);
  std::ranges::stable_sort(shown, std::greater(), [&](int index) {
    return std::tuple(held_up && IsAwaited(model, workers[index]), shares[workers[index].name()]);
  });
  shown.resize(std::min(shown.size(), kMostWorkersShown));
  std::ranges::sort(shown);

  Json data = Json::array();
  for (const int index : shown) {
    const v1::WorkerStatus& worker = workers[index];
    data.push_back({{"name", worker.name()},
                    {"state", WorkerState(model, worker)},
                    {"step", worker.step()},
                    {"delay_share", shares[worker.name()]}});
  }
  return data;
}

Json HistoryData(const Activity& activity, uint64_t step) {
  Json data = Json::array();
  for (const Activity::Point& point : activity.history()) {
    StageSeconds seconds = point.seconds;
    for (double& stage : seconds) stage /= point.steps;
    if (point.last_step - point.steps > step) break;  // Undone by a restore.
    data.push_back({{"step", point.last_step},
                    {"steps", point.steps},
                    {"loss", point.losses > 0 ? AnyNumber(point.loss / point.losses) : Json()},
                    {"seconds", seconds}});
  }
  return data;
}

Json CheckpointsData(const CheckpointSummary& summary) {
  Json latest = Json::array();
  for (const v1::Checkpoint& checkpoint : summary.latest) {
    const absl::Duration age = absl::Now() - absl::FromUnixMicros(checkpoint.created_unix_micros());
    latest.push_back({{"name", checkpoint.name()},
                      {"step", checkpoint.step()},
                      {"bytes", checkpoint.bytes()},
                      {"age", absl::ToDoubleSeconds(age)}});
  }
  return {{"count", summary.count}, {"bytes", summary.bytes}, {"latest", latest}};
}

Json ModelData(const ModelOverview& model, const Activity& activity) {
  const v1::ModelStatus& status = model.status;
  std::vector<double> rates = activity.group_rates();
  if (const auto rate = activity.default_rate()) rates.insert(rates.begin(), *rate);
  Json scalars = Json::array();
  for (const auto& [name, value] : activity.scalars()) {
    scalars.push_back({{"name", name}, {"value", AnyNumber(value)}});
  }
  return {
      {"name", status.name()},
      {"forming", model.forming},
      {"finished", status.finished()},
      {"diverged", status.diverged()},
      {"problem", status.problem()},
      {"dropped", model.dropped},
      {"waiting_for", status.waiting_for()},
      {"waiting", absl::ToDoubleSeconds(model.waiting)},
      {"idle", absl::ToDoubleSeconds(model.idle)},
      {"step", status.step()},
      {"optimizer", status.optimizer()},
      {"parameters", status.parameters()},
      {"snapshot_step", status.snapshot_step()},
      {"snapshot_age", absl::ToDoubleSeconds(model.snapshot_age)},
      {"journal_bytes", status.journal_bytes()},
      {"gradient_norm", activity.steps() > 0 ? AnyNumber(activity.gradient_norm()) : Json()},
      {"learning_rates", rates},
      {"scalars", scalars},
      {"joined", status.workers_size()},
      {"absent", AbsentWorkers(status)},
      {"workers", WorkersData(model, activity)},
      {"checkpoints", CheckpointsData(model.checkpoints)},
      {"history", HistoryData(activity, status.step())},
  };
}

Json ServerData(const Overview& overview) {
  const v1::GetStatusResponse& server = overview.server;
  Json memory = Json::array();
  for (const auto& [purpose, bytes] : MemoryByPurpose(overview)) {
    memory.push_back({{"purpose", purpose}, {"bytes", bytes}});
  }
  Json shards = Json::array();
  for (const v1::ShardStatus& shard : server.shards()) {
    shards.push_back({{"address", shard.address()},
                      {"problem", shard.problem()},
                      {"memory_limit", shard.memory_limit_bytes()},
                      {"memory_reserved", shard.memory_reserved_bytes()},
                      {"disk_free", shard.disk_free_bytes()}});
  }
  return {{"version", server.version()},
          {"durability", server.durability()},
          {"simd", server.simd()},
          {"shard", overview.shard},
          {"shard_count", overview.shards},
          {"lead", overview.lead},
          {"storage_error", server.storage_error()},
          {"writes_stalled", overview.volume.writes_stalled},
          {"memory_limit", server.memory_limit_bytes()},
          {"memory", memory},
          {"disk_size", overview.volume.disk_bytes},
          {"disk_free", server.disk_free_bytes()},
          {"disk_needed", overview.disk_needed_bytes},
          {"shards", shards}};
}

}  // namespace

std::string PageData(const Metrics& metrics, Overview overview, const std::string& model_prefix) {
  Json data = ServerData(overview);
  data["refusals"] = metrics.totals().refusals;
  data["stages"] = kStageNames;
  data["omitted"] = KeepModels(overview, model_prefix, kMostModelsShown);
  Json& models = data["models"] = Json::array();
  for (const ModelOverview& model : overview.models) {
    models.push_back(ModelData(model, metrics.ActivityOf(model.status.name())));
  }
  Json& parts = data["parts"] = Json::array();
  for (const PartOverview& part : overview.parts) {
    parts.push_back({{"model", part.model},
                     {"step", part.step},
                     {"votes", part.votes},
                     {"preparing", absl::ToDoubleSeconds(part.preparing)},
                     {"memory", part.memory.total()}});
  }
  // An error from the system or another server need not be UTF-8.
  return data.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

}  // namespace stepwell::server
