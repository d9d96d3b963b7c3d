#include "server/telemetry/page_data.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <nlohmann/json.hpp>
#include <numeric>
#include <tuple>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "base/errors.h"
#include "proto/lateness.h"
#include "server/replica/copies.h"
#include "server/telemetry/digest.h"

namespace stepwell::server {
namespace {

using Json = nlohmann::json;

// A model is overdue once it has gone without a step for this long, and this many usual steps.
constexpr absl::Duration kPatience = absl::Seconds(3);
constexpr double kPatienceSteps = 5;

// A model, and what the page needs in order to rank and judge it.
struct Subject {
  const ModelOverview* model;
  StageSeconds stages;
  Pace::Shares delay_shares;
  absl::Duration since_dropped;

  bool overdue() const {
    return model->idle > std::max(kPatience, absl::Seconds(kPatienceSteps * TotalOf(stages)));
  }
  bool live() const {
    return !model->status.finished() && model->status.workers_size() > 0 && !overdue();
  }
  double DelayShareOf(const v1::WorkerStatus& worker) const {
    const auto found = delay_shares.find(worker.name());
    return found == delay_shares.end() || worker.finished() ? 0 : found->second;
  }
};

// In the order of the page. It does not depend on which live model stepped last, or the cards would
// trade places at every refresh.
std::vector<Subject> RankSubjects(const Metrics& metrics, const Overview& overview,
                                  const std::string& chosen) {
  std::vector<Subject> subjects;
  subjects.reserve(overview.models.size());
  for (const ModelOverview& model : overview.models) {
    const Activity activity = metrics.ActivityOf(model.status.name());
    subjects.push_back({&model, activity.pace().Stages(), activity.pace().DelayShares(),
                        absl::Now() - activity.dropped_at()});
  }
  std::ranges::sort(subjects, {}, [&](const Subject& subject) {
    const ModelOverview& model = *subject.model;
    const std::string_view name = model.status.name();
    return std::tuple(name != chosen, !subject.live(), model.status.problem().empty(),
                      model.forming, subject.live() ? absl::ZeroDuration() : model.idle, name);
  });
  return subjects;
}

// JSON has no NaN or infinity, and those are the losses that matter most.
Json AnyNumber(double value) {
  return std::isfinite(value) ? Json(value) : Json(absl::StrCat(value));
}

bool IsLeftBehind(const v1::WorkerStatus& worker) {
  return worker.turned_away() >= kLatePushesToBeLeftBehind && !worker.finished() &&
         !worker.lapsed();
}

const char* WorkerState(const ModelOverview& model, const v1::WorkerStatus& worker) {
  if (model.forming) return "joined";
  if (worker.finished()) return "finished";
  if (worker.lapsed()) return "lapsed";
  if (IsLeftBehind(worker)) return "late";
  if (worker.pushed()) return "pushed";
  return IsAwaited(model, worker) ? "awaited" : "working";
}

Json WorkerData(const Subject& subject, const v1::WorkerStatus& worker) {
  return {{"name", worker.name()},
          {"state", WorkerState(*subject.model, worker)},
          {"step", worker.step()},
          {"turned_away", worker.turned_away()},
          {"delay_share", subject.DelayShareOf(worker)}};
}

Json WorkersData(const Subject& subject) {
  const ModelOverview& model = *subject.model;
  const auto& workers = model.status.workers();
  std::vector<int> shown(workers.size());
  std::iota(shown.begin(), shown.end(), 0);
  // In a healthy job most workers are awaited for a moment, which says nothing about them.
  const bool held_up = model.waiting > absl::Seconds(1);
  std::ranges::stable_sort(shown, std::greater(), [&](int index) {
    const v1::WorkerStatus& worker = workers[index];
    return std::tuple(IsLeftBehind(worker), held_up && IsAwaited(model, worker),
                      subject.DelayShareOf(worker), !worker.finished() && !worker.lapsed());
  });
  shown.resize(std::min(shown.size(), kMostWorkersShown));
  std::ranges::sort(shown);

  Json data = Json::array();
  for (const int index : shown) data.push_back(WorkerData(subject, workers[index]));
  return data;
}

Json HistoryData(const Activity& activity) {
  Json data = Json::array();
  for (const Activity::Point& point : activity.history()) {
    StageSeconds seconds = point.seconds;
    for (double& stage : seconds) stage /= point.steps;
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

// The edge of the bucket that holds the `percent`th percentile of the lookups, and whether that
// percentile is over the edge, as it is in the last bucket. Null if there have been none.
Json PercentileData(const LookupTimings& lookups, uint64_t percent) {
  const uint64_t total = std::reduce(lookups.counts.begin(), lookups.counts.end());
  if (total == 0) return {};
  uint64_t within = 0;
  for (size_t bucket = 0; bucket < kLookupSecondsEdges.size(); ++bucket) {
    within += lookups.counts[bucket];
    if (100 * within >= percent * total) {
      return {{"edge", kLookupSecondsEdges[bucket]}, {"over", false}};
    }
  }
  return {{"edge", kLookupSecondsEdges.back()}, {"over", true}};
}

Json TablesData(const v1::ModelStatus& model) {
  Json first = Json::array();
  uint64_t rows = 0;
  for (const v1::TableStatus& table : model.tables()) {
    rows += table.rows();
    if (first.size() == kMostTablesShown) continue;
    const uint64_t reads = table.cache_hits() + table.cache_misses();
    const double hit_share = static_cast<double>(table.cache_hits()) / std::max<double>(reads, 1);
    const LookupTimings lookups = LookupTimingsOf(table);
    first.push_back({{"name", table.name()},
                     {"dim", table.dim()},
                     {"dtype", DtypeLabel(table)},
                     {"on_disk", table.device() == v1::DEVICE_DISK},
                     {"rows", table.rows()},
                     {"max_rows", table.max_rows()},
                     {"evictions", table.evictions()},
                     {"bytes", table.bytes()},
                     {"memory", table.memory_bytes()},
                     {"hit_share", reads > 0 ? Json(hit_share) : Json()},
                     {"lookup_median", PercentileData(lookups, 50)},
                     {"lookup_p99", PercentileData(lookups, 99)},
                     // A lead that has restarted knows only its own part, until every shard is up.
                     {"partial", table.shard_rows_size() < model.shard_bytes_size()}});
  }
  return {{"count", model.tables_size()}, {"rows", rows}, {"first", first}};
}

// Why a round was dropped since the last step, or null. Trouble with a shard or with storage is
// left to the status, which also knows when it is over.
Json DroppedData(const Subject& subject) {
  const absl::Status& dropped = subject.model->dropped;
  const bool recent = subject.since_dropped < kPatience;
  if (dropped.ok() || dropped.code() == StateLost.code) return {};
  if (dropped.code() == Unavailable.code && !recent) return {};
  return {{"why", std::string(dropped.message())},
          {"age", absl::ToDoubleSeconds(subject.since_dropped)},
          {"recent", recent}};
}

// What the page needs in order to say how a model is doing.
Json SummaryData(const Subject& subject) {
  const ModelOverview& model = *subject.model;
  const v1::ModelStatus& status = model.status;
  const auto& workers = status.workers();
  const auto slowest = std::ranges::max_element(
      workers, {}, [&](const v1::WorkerStatus& worker) { return subject.DelayShareOf(worker); });
  const auto late = std::ranges::find_if(workers, IsLeftBehind);
  return {
      {"name", status.name()},
      {"forming", model.forming},
      {"finished", status.finished()},
      {"diverged", status.diverged()},
      {"published", status.published()},
      {"problem", status.problem()},
      {"quarantined", IsQuarantined(status)},
      {"dropped", DroppedData(subject)},
      {"waiting_for", status.waiting_for()},
      {"waiting", absl::ToDoubleSeconds(model.waiting)},
      {"idle", absl::ToDoubleSeconds(model.idle)},
      {"overdue", subject.overdue()},
      {"step", status.step()},
      {"stages", subject.stages},
      {"elastic", status.mode().has_elastic()},
      {"joined", status.workers_size()},
      {"absent", AbsentWorkers(status)},
      {"slowest", slowest != workers.end() ? WorkerData(subject, *slowest) : Json()},
      {"first_late", late != workers.end() ? WorkerData(subject, *late) : Json()},
      {"late", std::ranges::count_if(workers, IsLeftBehind)},
  };
}

// What a card adds to the summary.
Json DetailData(const Subject& subject, const Activity& activity) {
  const v1::ModelStatus& status = subject.model->status;
  std::vector<double> rates = activity.group_rates();
  if (const auto rate = activity.default_rate()) rates.insert(rates.begin(), *rate);
  Json scalars = Json::array();
  for (const auto& [name, value] : activity.scalars()) {
    scalars.push_back({{"name", name}, {"value", AnyNumber(value)}});
  }
  // A step of skips has no gradient, and a copy does not know its last step's.
  const bool has_norm = !status.last_outcome().contributors().empty();
  return {
      {"optimizer", status.optimizer()},
      {"parameters", status.parameters()},
      {"snapshot_step", status.snapshot_step()},
      {"journal_bytes", status.journal_bytes()},
      {"gradient_norm", has_norm ? AnyNumber(status.last_outcome().grad_norm()) : Json()},
      {"learning_rates", rates},
      {"scalars", scalars},
      {"workers", WorkersData(subject)},
      {"tables", TablesData(status)},
      {"checkpoints", CheckpointsData(subject.model->checkpoints)},
      {"history", HistoryData(activity)},
  };
}

// The room without which some model's next push is refused: that for a snapshot, and for the step.
uint64_t DiskNeeded(const Overview& overview) {
  uint64_t step = 0;
  for (const ModelOverview& model : overview.models) step = std::max(step, model.memory.parameters);
  for (const PartOverview& part : overview.parts) step = std::max(step, part.memory.parameters);
  return overview.disk_needed_bytes + step;
}

// Null without an arbiter.
Json ReplicationData(const v1::ReplicationStatus& replication) {
  if (replication.copies().empty()) return {};
  Json copies = Json::array();
  for (const v1::ReplicationStatus::Copy& copy : replication.copies()) {
    copies.push_back({{"address", copy.address()},
                      {"role", RoleLabel(copy.role())},
                      {"lag", copy.lag_seconds()},
                      {"comparisons", copy.comparisons()},
                      {"mismatches", copy.mismatches()}});
  }
  return {{"term", replication.term()},
          {"copies", copies},
          {"in_sync", CopiesInSync(replication)},
          {"min_copies", replication.min_copies()},
          {"problem", replication.problem()}};
}

// A backup's problems may name any model, so a token with a prefix learns only that there is one.
Json BackupData(const v1::BackupStatus& backup, const std::string& model_prefix) {
  const auto reason = [&](const std::string& problem) {
    return problem.empty() || model_prefix.empty() ? problem : "A token with no prefix shows why.";
  };
  Json data = {{"destination", backup.destination()},
               {"age", backup.age_seconds()},
               {"interval", backup.interval_seconds()},
               {"problem", reason(backup.problem())},
               {"last", nullptr}};
  if (backup.has_last()) {
    data["last"] = {{"name", backup.last().name()},
                    {"bytes", backup.last().bytes()},
                    {"uploaded", backup.last().uploaded_bytes()},
                    {"problem", reason(backup.last().problem())}};
  }
  return data;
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
                      {"disk_free", shard.disk_free_bytes()},
                      {"replication", ReplicationData(shard.replication())}});
  }
  return {{"version", server.version()},
          {"durability", server.durability()},
          {"simd", server.simd()},
          {"shard", overview.shard},
          {"shard_count", overview.shards},
          {"lead", overview.lead},
          {"standby", IsStandby(overview)},
          {"replication", ReplicationData(server.replication())},
          {"storage_error", server.storage_error()},
          {"writes_stalled", overview.volume.writes_stalled},
          {"memory_limit", server.memory_limit_bytes()},
          {"memory", memory},
          {"disk_size", overview.volume.disk_bytes},
          {"disk_free", server.disk_free_bytes()},
          {"disk_needed", DiskNeeded(overview)},
          {"shards", shards}};
}

}  // namespace

std::optional<std::string> ParseDataPath(std::string_view path) {
  absl::string_view rest(path.data(), path.size());
  if (!absl::ConsumePrefix(&rest, "/status.json")) return std::nullopt;
  if (!rest.empty() && !absl::ConsumePrefix(&rest, "/")) return std::nullopt;
  if (rest.size() % 2 != 0 || !std::ranges::all_of(rest, absl::ascii_isxdigit)) return std::nullopt;
  return absl::HexStringToBytes(rest);
}

std::string PageData(const Metrics& metrics, Overview overview, const std::string& model_prefix,
                     const std::string& chosen) {
  Json data = ServerData(overview);
  data["refusals"] = metrics.totals().refusals;
  data["stages"] = kStageNames;
  data["backup"] =
      TakesBackups(overview) ? BackupData(overview.server.backup(), model_prefix) : Json();
  KeepModels(overview, model_prefix, std::numeric_limits<size_t>::max());
  Json& models = data["models"] = Json::array();
  for (const Subject& subject : RankSubjects(metrics, overview, chosen)) {
    Json model = SummaryData(subject);
    if (models.size() < kMostModelsShown) {
      model.update(DetailData(subject, metrics.ActivityOf(subject.model->status.name())));
    }
    models.push_back(std::move(model));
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
