#include "server/tables/table_set.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "base/check.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "server/tables/pinned_rows.h"
#include "server/tables/shortages.h"

namespace stepwell::server {
namespace {

// Files are not rewritten to save less than this.
constexpr uint64_t kSlackBytes = uint64_t{4} << 20;
// What RocksDB takes for its code and threads once it is paging rows, besides what it is told of.
constexpr uint64_t kPagingOverhead = uint64_t{8} << 20;
// Waking a thread takes about as long as finding or stepping this many rows.
constexpr size_t kRowsWorthSharing = 2048;
// However small a cache is so far, a lookup may bring this many rows into it at once.
constexpr size_t kLeastWarmed = 1024;

absl::Status NoSuchTable() { return StateLost("a batch of rows is for no table of the model"); }

void ForEach(RowSpace& space, size_t count, size_t rows, absl::FunctionRef<void(size_t)> work) {
  if (rows >= kRowsWorthSharing) return space.for_each(count, work);
  for (size_t index = 0; index < count; ++index) work(index);
}

std::span<const int64_t> IdsOf(const RowRequest& request) {
  if (request.ends.empty()) return request.ids;
  return request.ids.first(request.ends.back()).subspan(request.start);
}

void WarnOfMove(const Table& table) {
  spdlog::warn("{} does not fit in memory, so it is kept on disk; {}", table.description(),
               kRaiseMemoryLimit);
}

}  // namespace

absl::StatusOr<std::unique_ptr<TableSet>> TableSet::OpenRecord(RowSpace& space,
                                                               storage::RecordStore& records,
                                                               const std::string& key,
                                                               const stored::Manifest& manifest) {
  auto tables = std::make_unique<TableSet>(space, records);
  tables->read_only_ = true;
  RETURN_IF_ERROR(tables->Open(key, manifest, /*room=*/0));
  return tables;
}

Table& TableSet::Insert(uint32_t index, const v1::Tensor& spec, uint64_t now,
                        uint64_t earliest_since) {
  absl::ReleasableMutexLock lock(&readers_);
  Table& table =
      tables_.try_emplace(index, space_, readers_, index, spec, now, earliest_since).first->second;
  lock.Release();
  // It has no rows to move.
  STEPWELL_CHECK(
      table.MoveTo(read_only_ ? v1::DEVICE_DISK : spec.device(), spec.table().cache_bytes()).ok());
  return table;
}

void TableSet::Add(uint32_t index, const v1::Tensor& spec, uint64_t now, uint64_t earliest_since) {
  Table& table = Insert(index, spec, now, earliest_since);
  if (database_) {
    for (RowMap* map : table.records().maps()) map->Attach(*database_);
  }
  EnsureDatabase();
}

absl::Status TableSet::Open(const std::string& key, const stored::Manifest& manifest,
                            uint64_t room) {
  recovery_room_ = room;
  const uint64_t now = manifest.model().rounds().step();
  for (int index = 0; index < manifest.tensors_size(); ++index) {
    const v1::Tensor& spec = manifest.tensors(index);
    if (spec.role() != v1::ROLE_TABLE) continue;
    Table& table = Insert(index, spec, now, now);
    if (table.on_disk()) continue;
    if (const uint64_t needed = table.MemoryFor(manifest); needed <= room) {
      room -= needed;
    } else {
      WarnOfMove(table);
      RETURN_IF_ERROR(table.MoveTo(v1::DEVICE_DISK, spec.table().cache_bytes()));
    }
  }
  if (tables_.empty()) return absl::OkStatus();
  RETURN_IF_ERROR(OpenDatabase(key));
  for (auto& [index, table] : tables_) {
    RETURN_IF_ERROR(Annotate(table.Load(manifest), table.description()));
  }
  return absl::OkStatus();
}

void TableSet::Clear() {
  std::map<uint32_t, Table> tables;
  {
    const absl::MutexLock lock(&readers_);
    tables.swap(tables_);
  }
  tables.clear();
  database_.reset();
  lent_.reset();
}

bool TableSet::in_memory() const {
  return std::ranges::none_of(tables_, [](const auto& each) { return each.second.on_disk(); });
}

storage::RowUse TableSet::Use() {
  paged_ = !in_memory();
  lent_ = paged_ && !read_only_ ? space_.ReserveForDatabases() : nullptr;
  const uint64_t lent = std::max(lent_ ? lent_->bytes() : 0, kPagingOverhead) - kPagingOverhead;
  return {.read_only = read_only_, .paged = paged_, .lent_bytes = lent};
}

absl::Status TableSet::OpenDatabase(const std::string& key) {
  ASSIGN_OR_RETURN(database_, records_.OpenRows(key, Use()));
  discarded_.clear();
  for (auto& [index, table] : tables_) {
    for (RowMap* map : table.records().maps()) map->Attach(*database_);
  }
  return absl::OkStatus();
}

void TableSet::EnsureDatabase() {
  if (!database_ && !tables_.empty()) STEPWELL_CHECK(OpenDatabase("").ok());
  if (database_ && paged_ == in_memory()) database_->SetUse(Use());
}

const Table* TableSet::Find(uint32_t index) const {
  const auto found = tables_.find(index);
  return found == tables_.end() ? nullptr : &found->second;
}

absl::Status TableSet::OnTable(uint32_t index, absl::FunctionRef<absl::Status(Table&)> act) {
  const auto found = tables_.find(index);
  if (found == tables_.end()) return NoSuchTable();
  return Annotate(act(found->second), found->second.description());
}

void TableSet::Settle() {
  prepared_ = false;
  dropping_.clear();
  for (const uint32_t index : std::exchange(dropped_, {})) {
    absl::ReleasableMutexLock lock(&readers_);
    auto table = tables_.extract(index);
    lock.Release();
    for (const RowMap* map : table.mapped().records().maps()) discarded_.push_back(map->store());
  }
  for (auto& [index, table] : tables_) table.Settle();
  EnsureDatabase();
}

absl::Status TableSet::Prepare(std::span<const RowBatch> batches, uint64_t now, uint64_t next,
                               absl::FunctionRef<absl::Status()> plan) {
  std::map<uint32_t, size_t> rows;
  for (const RowBatch& batch : batches) rows[batch.shape().table] += batch.size();
  const auto attempt = [&](bool sweep_all) -> absl::Status {
    Settle();
    for (auto& [index, table] : tables_) {
      const size_t about = sweep_all && !table.on_disk() ? SIZE_MAX : rows[index];
      RETURN_IF_ERROR(Annotate(table.Sweep(about), table.description()));
      table.Begin(static_cast<int64_t>(now), static_cast<int64_t>(next));
    }
    return plan();
  };
  absl::Status status = attempt(/*sweep_all=*/false);
  if (absl::IsResourceExhausted(status)) {
    RETURN_IF_ERROR(EmptyCaches());
    status = attempt(/*sweep_all=*/true);
  }
  // During recovery, tables that nearly fill their room go to disk. If they take less, other models
  // are in the way, and those may be unloaded.
  while (IsShortOfMemory(status) && recovery_room_ && memory_bytes() > *recovery_room_ / 8 * 7 &&
         MoveLargestToDisk().ok()) {
    status = attempt(/*sweep_all=*/false);
  }
  prepared_ = status.ok();
  return status;
}

absl::Status TableSet::MoveLargestToDisk() {
  const auto memory = [](const auto& each) {
    return each.second.on_disk() ? 0 : each.second.records().Sum(&RowMap::memory_bytes);
  };
  Table& largest = std::ranges::max_element(tables_, {}, memory)->second;
  if (largest.on_disk()) return ResourceExhausted("all the tables are on disk");
  WarnOfMove(largest);
  Settle();
  return largest.MoveTo(v1::DEVICE_DISK, largest.spec().table().cache_bytes());
}

absl::Status TableSet::PrepareStep(std::span<const RowBatch> gradients, uint64_t now) {
  return Prepare(gradients, now, now + 1, [&]() -> absl::Status {
    for (const RowBatch& batch : gradients) {
      RETURN_IF_ERROR(
          OnTable(batch.shape().table, [&](Table& table) { return table.PlanStep(batch); }));
    }
    return absl::OkStatus();
  });
}

absl::Status TableSet::PrepareWrite(std::span<const RowBatch> rows, uint64_t now, bool initial) {
  return Prepare(rows, now, now, [&]() -> absl::Status {
    for (const RowBatch& batch : rows) {
      RETURN_IF_ERROR(OnTable(batch.shape().table,
                              [&](Table& table) { return table.PlanWrite(batch, initial); }));
    }
    return absl::OkStatus();
  });
}

absl::Status TableSet::PrepareAlterations(std::span<const Alteration> alterations, uint64_t now) {
  return Prepare({}, now, now, [&]() -> absl::Status {
    for (const Alteration& each : alterations) {
      if (each.spec == nullptr) dropping_.push_back(each.table);
      RETURN_IF_ERROR(OnTable(each.table, [&](Table& table) {
        if (each.spec == nullptr) return absl::OkStatus();
        // During recovery, the table fitted in memory when this change was logged. If it no longer
        // does, the model must still open.
        absl::Status planned = table.PlanOptions(*each.spec, each.moved);
        if (!recovery_room_ || !IsShortOfMemory(planned)) return planned;
        WarnOfMove(table);
        return table.PlanOptions(*each.spec, /*moved=*/false);
      }));
    }
    return absl::OkStatus();
  });
}

RowCounts TableSet::PlannedRows() const {
  RowCounts rows;
  for (const auto& [index, table] : tables_) {
    if (const RowAges* ages = table.planned_ages()) rows[index] = ages->rows();
  }
  return rows;
}

RowCounts TableSet::Excess(const RowCounts& elsewhere) const {
  RowCounts excess;
  for (const auto& [index, here] : PlannedRows()) {
    const uint64_t rows = here + (elsewhere.contains(index) ? elsewhere.at(index) : 0);
    const uint64_t bound = tables_.at(index).planned_options().max_rows();
    if (rows > bound) excess[index] = rows - bound;
  }
  return excess;
}

void TableSet::CountOldest(const RowCounts& rows, OldestRows& oldest) const {
  for (const auto& [index, count] : rows) {
    const Table* const table = Find(index);
    if (table == nullptr || table->planned_ages() == nullptr) continue;
    table->planned_ages()->Save(oldest[index], count);
  }
}

absl::StatusOr<Cutoffs> TableSet::ChooseCutoffs(
    const RowCounts& excess, std::span<const OldestRows* const> elsewhere) const {
  Cutoffs cutoffs;
  for (const auto& [index, rows] : excess) {
    const Table& table = tables_.at(index);
    RowAges ages = *table.planned_ages();
    for (const OldestRows* oldest : elsewhere) {
      if (oldest->contains(index)) RETURN_IF_ERROR(ages.Merge(oldest->at(index)));
    }
    ages.Evict(rows, cutoffs[index] = table.planned_options().cutoff());
  }
  return cutoffs;
}

bool TableSet::Apply(RowStepper stepper, const Cutoffs& cutoffs) {
  if (!std::exchange(prepared_, false)) return true;
  std::vector<const RowStep*> steps;
  size_t rows = 0;
  for (auto& [index, table] : tables_) {
    for (const RowStep& step : table.StartApplying())
      rows += steps.emplace_back(&step)->slots().size();
  }
  std::atomic<bool> finite = true;
  ForEach(space_, steps.size(), rows, [&](size_t index) {
    if (!steps[index]->Step(stepper)) finite = false;
  });
  for (auto& [index, table] : tables_) {
    table.FinishApplying(cutoffs.contains(index) ? &cutoffs.at(index) : nullptr);
  }
  dropped_ = std::exchange(dropping_, {});
  return finite;
}

// Once a third of the files would be old versions, writing all the rows into a new database takes
// less time and disk than a compaction.
bool TableSet::ShouldRewrite() const {
  return database_ && in_memory() &&
         database_->file_bytes() + Sum(&RowMap::unsaved_bytes) >
             Sum(&RowMap::disk_bytes) / 2 * 3 + kSlackBytes;
}

std::unique_ptr<RowCapture> TableSet::Capture(bool purge) {
  Settle();
  if (purge) RevokePinsIdleSince(absl::InfiniteFuture());
  RowCapture::Contents contents;
  if (ShouldRewrite() || (purge && in_memory())) {
    contents.replaced = std::exchange(database_, nullptr);
    EnsureDatabase();
  } else if (database_) {
    // RocksDB compacts as files grow, which deleting rows does not make them do.
    contents.compact =
        purge || database_->file_bytes() > 3 * Sum(&RowMap::disk_bytes) + 8 * kSlackBytes;
  }
  contents.database = database_;
  // A capture may fail, and discarding them again costs next to nothing.
  contents.discarded = discarded_;
  for (auto& [index, table] : tables_) {
    for (RowMap* map : table.records().maps()) contents.changes.push_back(map->Capture());
    table.Save(contents.tables[index]);
  }
  return std::make_unique<RowCapture>(records_, std::move(contents));
}

uint64_t TableSet::unsaved_bytes() const {
  return Sum(ShouldRewrite() ? &RowMap::disk_bytes : &RowMap::unsaved_bytes);
}

void TableSet::UpdateSpec(uint32_t index, v1::Tensor& spec) const {
  const v1::Table& options = tables_.at(index).spec().table();
  if (options.has_cutoff()) *spec.mutable_table()->mutable_cutoff() = options.cutoff();
}

std::unique_ptr<ChunkSource> TableSet::PinAfter(std::unique_ptr<ChunkSource> chunks) {
  std::vector<std::shared_ptr<RowPin>> pins;
  for (auto& [index, table] : tables_) {
    if (std::ranges::count(dropped_, index) > 0) continue;
    for (std::shared_ptr<RowPin>& pin : table.PinAll()) pins.push_back(std::move(pin));
  }
  return RowsAfter(std::move(chunks), std::move(pins));
}

absl::StatusOr<std::unique_ptr<ChunkSource>> TableSet::PinScan(uint32_t index,
                                                               const v1::PullRequest::Scan& scan) {
  std::vector<std::shared_ptr<RowPin>> pins;
  RETURN_IF_ERROR(OnTable(index, [&](Table& table) -> absl::Status {
    ASSIGN_OR_RETURN(pins, table.PinScan(scan));
    return absl::OkStatus();
  }));
  return RowsAfter(nullptr, std::move(pins));
}

void TableSet::RevokePinsIdleSince(absl::Time cutoff) {
  for (auto& [index, table] : tables_) {
    for (RowMap* map : table.records().maps()) map->RevokePinsIdleSince(cutoff);
  }
}

bool TableSet::Warm(std::span<const RowRequest> requests) {
  Settle();
  std::map<uint32_t, std::vector<int64_t>> ids;
  for (const RowRequest& request : requests) {
    const Table* const table = Find(request.table);
    if (table == nullptr || !table->on_disk()) continue;
    std::vector<int64_t>& all = ids[request.table];
    all.insert(all.end(), IdsOf(request).begin(), IdsOf(request).end());
  }
  for (const auto& [index, all] : ids) {
    Table& table = tables_.at(index);
    // They are held together, so that their misses are read together and none evicts another.
    std::span<const int64_t> rest = all;
    while (!rest.empty()) {
      const size_t count =
          std::min(rest.size(), std::max(table.records().rows.room(), kLeastWarmed));
      if (!table.Warm(rest.first(count)).ok()) return false;
      rest = rest.subspan(count);
      // More would only push out those that have just come.
      if (all.size() - rest.size() > 4 * table.records().rows.room() && !rest.empty()) return false;
    }
  }
  return true;
}

bool TableSet::GiveWay() {
  const uint64_t before = memory_bytes();
  EmptyCaches().IgnoreError();
  return memory_bytes() < before;
}

absl::Status TableSet::EmptyCaches() {
  Settle();
  for (auto& [index, table] : tables_) {
    for (RowMap* map : table.records().maps()) RETURN_IF_ERROR(map->EmptyCache());
  }
  return absl::OkStatus();
}

uint64_t TableSet::Sum(uint64_t (RowMap::*figure)() const) const {
  uint64_t total = 0;
  for (const auto& [index, table] : tables_) total += table.records().Sum(figure);
  return total;
}

std::vector<v1::TableStatus> TableSet::Status() const {
  std::vector<v1::TableStatus> statuses;
  statuses.reserve(tables_.size());
  for (const auto& [index, table] : tables_) {
    if (std::ranges::count(dropped_, index) == 0) statuses.push_back(table.Status());
  }
  return statuses;
}

bool TableSet::CanShowBefore(std::span<const RowRequest> requests) const {
  // Every table is asked, so that each keeps its rows the next time.
  return std::ranges::count_if(requests, [&](const RowRequest& request) {
           const Table* const table = Find(request.table);
           return table != nullptr && !table->View(/*before=*/true, kNoStep);
         }) == 0;
}

bool TableSet::HasCacheFor(std::span<const RowRequest> requests) const {
  return std::ranges::any_of(requests, [&](const RowRequest& request) {
    const Table* const table = Find(request.table);
    return table != nullptr && table->on_disk();
  });
}

absl::StatusOr<std::vector<RowBatch>> TableSet::LookUp(std::span<const RowRequest> requests,
                                                       const LookUpOptions& options) const {
  size_t ids = 0;
  for (const RowRequest& request : requests) ids += IdsOf(request).size();
  std::vector<absl::StatusOr<RowBatch>> found(requests.size());
  ForEach(space_, requests.size(), ids, [&](size_t index) {
    const Table* const table = Find(requests[index].table);
    std::optional<RowView> view;
    if (table != nullptr) view = table->View(options.before, options.since);
    if (!view) return void(found[index] = Unavailable("a table has been dropped"));
    view->counted = options.counted;
    found[index] = Gather(table->records(), requests[index], options.form, *view);
    if (found[index].ok()) return;
    found[index] = Annotate(found[index].status(), table->description());
  });
  std::vector<RowBatch> batches;
  batches.reserve(found.size());
  for (absl::StatusOr<RowBatch>& each : found) {
    RETURN_IF_ERROR(each.status());
    batches.push_back(*std::move(each));
  }
  return batches;
}

void TableSet::CountLookUp(std::span<const RowRequest> requests, absl::Duration elapsed) const {
  const absl::ReaderMutexLock lock(&readers_);
  for (size_t index = 0; index < requests.size(); ++index) {
    if (index > 0 && requests[index - 1].table == requests[index].table) continue;
    if (const Table* table = Find(requests[index].table)) table->CountLookUp(elapsed);
  }
}

}  // namespace stepwell::server
