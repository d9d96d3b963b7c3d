#include "server/telemetry/scrape.h"

#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <numeric>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "server/replica/copies.h"
#include "server/telemetry/digest.h"

namespace stepwell::server {
namespace {

using Labels = std::vector<prometheus::ClientMetric::Label>;
using prometheus::MetricType;

constexpr size_t kMostTablesScraped = 3200;  // Each model in a scrape may have an equal share.

// Gathers samples, in any order, into the families of one scrape. Names get the prefix `stepwell_`.
class Exposition {
 public:
  template <typename Number>
  void Gauge(const char* name, const char* help, const Labels& labels, Number value) {
    Add(MetricType::Gauge, name, help, labels).gauge.value = static_cast<double>(value);
  }

  template <typename Number>
  void Counter(const char* name, const char* help, const Labels& labels, Number value) {
    Add(MetricType::Counter, name, help, labels).counter.value = static_cast<double>(value);
  }

  template <const auto& kEdges>
  void Histogram(const char* name, const char* help, const Labels& labels,
                 const Distribution<kEdges>& values) {
    auto& histogram = Add(MetricType::Histogram, name, help, labels).histogram;
    histogram.sample_sum = values.sum;
    for (size_t bucket = 0; bucket < values.counts.size(); ++bucket) {
      histogram.sample_count += values.counts[bucket];
      const double bound = bucket < kEdges.size() ? kEdges[bucket] : HUGE_VAL;
      histogram.bucket.push_back({histogram.sample_count, bound});
    }
  }

  // In the text format.
  std::string Finish() && {
    std::vector<prometheus::MetricFamily> families;
    families.reserve(families_.size());
    for (auto& [name, family] : families_) families.push_back(std::move(family));
    return prometheus::TextSerializer().Serialize(families);
  }

 private:
  prometheus::ClientMetric& Add(MetricType type, const char* name, const char* help,
                                const Labels& labels) {
    const auto [entry, is_new] = families_.try_emplace(name);
    if (is_new) entry->second = {absl::StrCat("stepwell_", name), help, type};
    return entry->second.metric.emplace_back(prometheus::ClientMetric{.label = labels});
  }

  std::map<std::string, prometheus::MetricFamily> families_;
};

void ExposeTotals(const Metrics::Totals& totals, Exposition& out) {
  for (const auto& [reason, count] : totals.refusals) {
    out.Counter("pushes_refused_total", "Pushes refused, by the error that the worker got.",
                {{"reason", reason}}, count);
  }
  const auto snapshots = [&](const char* result, uint64_t count) {
    out.Counter("snapshots_total", "Snapshots attempted, by result.", {{"result", result}}, count);
  };
  snapshots("ok", std::reduce(totals.snapshots.counts.begin(), totals.snapshots.counts.end()));
  snapshots("failed", totals.failed_snapshots);
  out.Histogram("snapshot_duration_seconds", "Time that a successful snapshot took.", {},
                totals.snapshots);
  out.Counter("received_bytes_total", "Tensor values received.", {}, totals.received_bytes);
  out.Counter("sent_bytes_total", "Tensor values sent.", {}, totals.sent_bytes);
}

void ExposeServer(const Overview& overview, Exposition& out) {
  const v1::GetStatusResponse& server = overview.server;
  out.Gauge("server_info", "Always 1. The labels describe the server.",
            {{"version", server.version()},
             {"durability", server.durability()},
             {"simd", server.simd()},
             {"shard", std::to_string(overview.shard)}},
            1);
  const int shards_used = IsStandby(overview) ? 0 : server.shards_size();
  for (int shard = 0; shard < shards_used; ++shard) {
    out.Gauge("shard_up", "1 if the lead can use the shard.", {{"shard", std::to_string(shard)}},
              server.shards(shard).problem().empty());
  }
  out.Gauge("memory_limit_bytes", "The part of the memory limit that is for tensors.", {},
            server.memory_limit_bytes());
  out.Gauge("memory_reserved_bytes", "Tensor memory that is spoken for.", {},
            server.memory_reserved_bytes());
  for (const auto& [purpose, bytes] : MemoryByPurpose(overview)) {
    out.Gauge("memory_purpose_bytes", "Reserved tensor memory, by purpose.", {{"purpose", purpose}},
              bytes);
  }
  out.Counter("delta_encodings_total", "Spans of at most 1 MiB that were encoded as deltas.", {},
              overview.delta_encodings);
  out.Gauge("memory_held_bytes", "Memory that the tensor allocator has in use or pooled.", {},
            overview.held_bytes);
}

void ExposeStorage(const Overview& overview, Exposition& out) {
  const storage::VolumeStats& volume = overview.volume;
  out.Gauge("disk_size_bytes", "Size of the data directory's disk.", {}, volume.disk_bytes);
  out.Gauge("disk_free_bytes", "Room left on the data directory's disk.", {},
            overview.server.disk_free_bytes());
  out.Gauge("disk_needed_bytes", "Room that is kept for a snapshot, and that no push may take.", {},
            overview.disk_needed_bytes);
  out.Gauge("storage_failed", "1 if storage refuses writes until the server restarts.", {},
            !overview.server.storage_error().empty());
  out.Gauge("rocksdb_table_bytes", "RocksDB's live files for the tables in use.", {},
            volume.table_bytes);
  out.Gauge("rocksdb_memtable_bytes", "RocksDB's unflushed memtables.", {}, volume.memtable_bytes);
  out.Gauge("rocksdb_pending_compaction_bytes", "What RocksDB estimates it has yet to compact.", {},
            volume.pending_compaction_bytes);
  out.Gauge("rocksdb_writes_stalled", "1 if RocksDB is slowing or stopping writes.", {},
            volume.writes_stalled);
  out.Counter("rocksdb_background_errors_total", "Flushes and compactions that failed.", {},
              volume.background_errors);
}

// Each copy gives only its own figures, so that none is counted twice.
void ExposeCopy(const Overview& overview, Exposition& out) {
  using Status = v1::ReplicationStatus;
  const Status& replication = overview.server.replication();
  if (replication.copies().empty()) return;
  const Status::Copy& self = replication.copies(0);
  const std::string shard = std::to_string(overview.shard);
  const Labels labels = {{"shard", shard}};
  for (const auto role : {Status::ROLE_PRIMARY, Status::ROLE_IN_SYNC, Status::ROLE_CATCHING_UP}) {
    out.Gauge("copy_role", "1 for the role that this copy has in its shard.",
              {{"shard", shard}, {"role", RoleLabel(role)}}, self.role() == role);
  }
  out.Gauge("term", "Rises each time that a copy becomes the shard's primary.", labels,
            replication.term());
  out.Counter("hash_comparisons_total", "Times that this copy compared its state as a standby.",
              labels, self.comparisons());
  out.Counter("hash_mismatches_total", "Comparisons in which it differed from the primary's.",
              labels, self.mismatches());
  if (IsStandby(overview)) {
    out.Gauge("standby_lag_seconds", "Time since the state in its memory was the primary's.",
              labels, self.lag_seconds());
    return;
  }
  out.Gauge("copies_in_sync", "The shard's copies that are in sync, counting the primary.", labels,
            CopiesInSync(replication));
  out.Gauge("min_copies", "The copies that must be in sync for the primary to serve.", labels,
            replication.min_copies());
}

void ExposeBackups(const v1::BackupStatus& backup, Exposition& out) {
  out.Gauge("backup_age_seconds",
            "Time since the last backup was known to be current, or since the server started.", {},
            backup.age_seconds());
  out.Gauge("backup_interval_seconds", "The time between backups.", {}, backup.interval_seconds());
  out.Gauge("backup_failed", "1 if the latest attempt at a backup failed.", {},
            !backup.problem().empty());
  if (!backup.has_last()) return;
  out.Gauge("backup_incomplete", "1 if the last backup lacks a model, or has an earlier step.", {},
            !backup.last().problem().empty());
  out.Gauge("backup_bytes", "The whole size of the last backup.", {}, backup.last().bytes());
  out.Gauge("backup_uploaded_bytes", "How much of the last backup no earlier one had.", {},
            backup.last().uploaded_bytes());
}

void ExposeWorkers(const ModelOverview& model, Exposition& out) {
  const std::string& name = model.status.name();
  uint64_t pushed = 0;
  uint64_t finished = 0;
  uint64_t lapsed = 0;
  size_t named = 0;
  for (const v1::WorkerStatus& worker : model.status.workers()) {
    finished += worker.finished() ? 1 : 0;
    lapsed += worker.lapsed() ? 1 : 0;
    pushed += worker.pushed() && !worker.finished() ? 1 : 0;
    if (IsAwaited(model, worker) && named++ < kMostWorkersScraped) {
      out.Gauge("worker_awaited_seconds", "How long the open round has waited for the worker.",
                {{"model", name}, {"worker", worker.name()}}, absl::ToDoubleSeconds(model.waiting));
    }
  }
  const auto count = [&](const char* state, uint64_t workers) {
    out.Gauge("model_workers", "The model's workers, by state.",
              {{"model", name}, {"state", state}}, workers);
  };
  count("working", model.status.workers_size() - pushed - finished - lapsed);
  count("pushed", pushed);
  count("finished", finished);
  count("lapsed", lapsed);
  count("absent", AbsentWorkers(model.status));
  out.Gauge("model_waiting_seconds", "How long a worker has been waiting for the others.",
            {{"model", name}}, absl::ToDoubleSeconds(model.waiting));
}

void ExposeModel(const ModelOverview& model, Exposition& out) {
  const v1::ModelStatus& status = model.status;
  const Labels labels = {{"model", status.name()}};
  out.Gauge("model_step", "The model's step.", labels, status.step());
  out.Gauge("model_idle_seconds", "Time since the model last stepped, or was opened or loaded.",
            labels, absl::ToDoubleSeconds(model.idle));
  out.Gauge("model_diverged", "1 if a step has left a parameter that is not finite.", labels,
            status.diverged());
  out.Gauge("model_state_lost", "1 if a shard has lost its part of the model.", labels,
            !status.problem().empty() && !IsQuarantined(status));
  out.Gauge("model_quarantined", "1 if the model is damaged, or does not fit.", labels,
            IsQuarantined(status));
  out.Gauge("model_parameters", "Elements in all the model's parameters.", labels,
            status.parameters());
  out.Gauge("model_memory_bytes", "Memory that the model holds on this server.", labels,
            model.memory.total());
  out.Gauge("model_journal_bytes", "Journal that a recovery would replay.", labels,
            status.journal_bytes());
  out.Gauge("model_snapshot_step", "The step of the model's latest snapshot.", labels,
            status.snapshot_step());
  out.Gauge("model_snapshot_age_seconds", "Time since the model was last snapshotted or loaded.",
            labels, absl::ToDoubleSeconds(model.snapshot_age));
  out.Gauge("model_checkpoints", "Checkpoints that the model has.", labels,
            model.checkpoints.count);
  out.Gauge("model_checkpoint_bytes", "Size of all the model's checkpoints.", labels,
            model.checkpoints.bytes);
}

void ExposeTable(const std::string& model, const v1::TableStatus& table, Exposition& out) {
  const Labels labels = {{"model", model}, {"table", table.name()}};
  out.Gauge("table_info", "Always 1. The labels say how the table's rows are held.",
            {{"model", model},
             {"table", table.name()},
             {"dtype", DtypeLabel(table)},
             {"device", table.device() == v1::DEVICE_DISK ? "disk" : "cpu"}},
            1);
  out.Gauge("table_rows", "Rows that take room, on all shards.", labels, table.rows());
  if (table.max_rows() > 0) {
    out.Gauge("table_max_rows", "The most rows that the table keeps.", labels, table.max_rows());
  }
  out.Gauge("table_bytes", "The size of the rows, with optimizer state.", labels, table.bytes());
  out.Counter("table_cache_hits_total", "Rows of a table on disk that were found in its cache.",
              labels, table.cache_hits());
  out.Counter("table_cache_misses_total", "Rows of a table on disk that were sought there.", labels,
              table.cache_misses());
  out.Counter("table_evictions_total", "Rows that were forgotten to keep the table in its bound.",
              labels, table.evictions());
  out.Histogram("table_lookup_duration_seconds", "Time that a shard took to answer a lookup.",
                labels, LookupTimingsOf(table));
}

// The first `most` of them.
void ExposeTables(const v1::ModelStatus& model, size_t most, Exposition& out) {
  const int scraped = std::min(model.tables_size(), static_cast<int>(most));
  for (int index = 0; index < scraped; ++index) ExposeTable(model.name(), model.tables(index), out);
}

void ExposeActivity(const std::string& model, const Activity& activity, Exposition& out) {
  const Labels labels = {{"model", model}};
  out.Counter("steps_total", "Steps applied.", labels, activity.steps());
  out.Counter("rounds_dropped_total", "Complete rounds whose step could not be taken.", labels,
              activity.dropped_rounds());
  out.Counter("pushes_turned_away_total", "Pushes that were too stale to count.", labels,
              activity.turned_away());
  if (activity.steps() == 0) return;

  out.Histogram("push_staleness", "How many steps old the pushes that counted were.", labels,
                activity.staleness());
  out.Histogram("step_duration_seconds", "Time from one step to the next.", labels,
                activity.step_times());
  for (size_t stage = 0; stage < kStageNames.size(); ++stage) {
    out.Histogram("step_stage_duration_seconds", "Time that a step spent in each stage.",
                  {{"model", model}, {"stage", kStageNames[stage]}}, activity.stages()[stage]);
  }
  out.Gauge("gradient_norm", "L2 norm of the latest step's mean gradient, before clipping.", labels,
            activity.gradient_norm());
  const auto rate = [&](const std::string& group, double value) {
    out.Gauge("learning_rate", "The latest step's learning rate, by parameter group.",
              {{"model", model}, {"group", group}}, value);
  };
  if (const std::optional<double> value = activity.default_rate()) rate("default", *value);
  for (size_t group = 0; group < activity.group_rates().size(); ++group) {
    rate(std::to_string(group), activity.group_rates()[group]);
  }
  for (const auto& [name, value] : activity.scalars()) {
    out.Gauge("reported_scalar", "A number that workers report, such as the loss.",
              {{"model", model}, {"scalar", name}}, value);
  }

  std::vector<Activity::Straggler> stragglers = activity.Stragglers();
  std::ranges::stable_sort(stragglers, std::greater(), &Activity::Straggler::recent_share);
  stragglers.resize(std::min(stragglers.size(), kMostWorkersScraped));
  for (const Activity::Straggler& straggler : stragglers) {
    out.Counter("worker_delay_seconds_total", "Time that rounds waited for this worker alone.",
                {{"model", model}, {"worker", straggler.name}}, straggler.seconds);
  }
}

void ExposePart(const PartOverview& part, Exposition& out) {
  const Labels labels = {{"model", part.model}};
  out.Gauge("part_memory_bytes", "Memory that this follower holds for the model.", labels,
            part.memory.total());
  out.Counter("part_votes_total", "Steps that this follower has prepared.", labels, part.votes);
  out.Counter("part_prepare_seconds_total", "Time that it took to fold and journal them.", labels,
              absl::ToDoubleSeconds(part.preparing));
}

}  // namespace

std::string Scrape(const Metrics& metrics, std::optional<Overview> overview, bool ready,
                   const std::optional<std::string>& model_prefix) {
  Exposition out;
  ExposeTotals(metrics.totals(), out);
  out.Gauge("ready", "1 if the server accepts calls, or is a standby in sync.", {}, ready);
  if (!overview) return std::move(out).Finish();

  ExposeServer(*overview, out);
  ExposeStorage(*overview, out);
  ExposeCopy(*overview, out);
  if (TakesBackups(*overview)) ExposeBackups(overview->server.backup(), out);
  if (!model_prefix) return std::move(out).Finish();

  out.Gauge("models_omitted", "Models that have no series, because there are too many.", {},
            KeepModels(*overview, *model_prefix, kMostModelsScraped));
  for (const ModelOverview& model : overview->models) {
    ExposeWorkers(model, out);
    if (model.forming) continue;
    ExposeModel(model, out);
    ExposeTables(model.status, kMostTablesScraped / overview->models.size(), out);
    ExposeActivity(model.status.name(), metrics.ActivityOf(model.status.name()), out);
  }
  for (const PartOverview& part : overview->parts) ExposePart(part, out);
  return std::move(out).Finish();
}

}  // namespace stepwell::server
