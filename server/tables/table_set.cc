#include "server/tables/table_set.h"

#include <algorithm>
#include <utility>

#include "base/check.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "proto/tensors.h"

namespace stepwell::server {
namespace {

class PinnedRows final : public ChunkSource {
 public:
  PinnedRows(std::unique_ptr<ChunkSource> chunks, std::vector<std::shared_ptr<RowPin>> pins)
      : chunks_(std::move(chunks)), pins_(std::move(pins)), in_memory_(pins_), in_store_(pins_) {}
  ~PinnedRows() override {
    for (const std::shared_ptr<RowPin>& pin : pins_) pin->Release();
  }

  absl::StatusOr<BufferRef> Next() override {
    RenewLeases();
    return chunks_->Next();
  }

  absl::StatusOr<BufferRef> NextRows() override {
    RenewLeases();
    while (ready_.empty() && !in_store_.empty()) RETURN_IF_ERROR(ReadMore());
    if (ready_.empty()) return BufferRef();
    BufferRef rows = ready_.back().buffer();
    ready_.pop_back();
    return rows;
  }

 private:
  void RenewLeases() {
    if (absl::Now() < renewed_ + absl::Milliseconds(100)) return;
    renewed_ = absl::Now();
    for (const std::shared_ptr<RowPin>& pin : pins_) pin->Renew();
  }

  // Memory comes first, and every table's in turn, because there training has to make copies.
  absl::Status ReadMore() {
    const bool memory = !in_memory_.empty();
    std::vector<std::shared_ptr<RowPin>>& pins = memory ? in_memory_ : in_store_;
    turn_ = memory ? (turn_ + 1) % pins.size() : 0;
    RowPin& pin = *pins[turn_];
    ASSIGN_OR_RETURN(const bool more, memory ? pin.ReadMemory(ready_) : pin.ReadStore(ready_));
    if (!more) pins.erase(pins.begin() + static_cast<ptrdiff_t>(turn_));
    return absl::OkStatus();
  }

  const std::unique_ptr<ChunkSource> chunks_;
  const std::vector<std::shared_ptr<RowPin>> pins_;
  std::vector<std::shared_ptr<RowPin>> in_memory_;  // Those with more to read there.
  std::vector<std::shared_ptr<RowPin>> in_store_;
  size_t turn_ = 0;
  std::vector<RowBatch> ready_;
  absl::Time renewed_ = absl::InfinitePast();
};

// Keeps the set whose rows it reads.
struct RecordRows final : ChunkSource {
  absl::StatusOr<BufferRef> Next() override { return pinned->Next(); }
  absl::StatusOr<BufferRef> NextRows() override { return pinned->NextRows(); }

  std::unique_ptr<TableSet> tables;
  std::unique_ptr<ChunkSource> pinned;
};

absl::Status WriteChanges(const RowChanges& changes, storage::RowStore& store) {
  std::vector<storage::RowStore::Row> rows;
  for (const int64_t id : changes.erased) {
    rows.push_back({id, {}});
    if (rows.size() == 4096) RETURN_IF_ERROR(store.Write(std::exchange(rows, {})));
  }
  RETURN_IF_ERROR(store.Write(rows));
  return changes.pin->WriteTo(store, changes.bytes);
}

}  // namespace

RowCapture::RowCapture(storage::RecordStore& records,
                       std::shared_ptr<storage::RowDatabase> database,
                       std::shared_ptr<storage::RowDatabase> replaced,
                       std::vector<std::shared_ptr<RowChanges>> changes)
    : records_(records),
      database_(std::move(database)),
      replaced_(std::move(replaced)),
      changes_(std::move(changes)) {
  for (const std::shared_ptr<RowChanges>& each : changes_) bytes_ += each->bytes;
}

absl::Status RowCapture::Save(const std::string& key, stored::Manifest& manifest) {
  replaced_.reset();
  manifest.clear_row_counts();
  absl::Status status;
  for (const std::shared_ptr<RowChanges>& each : changes_) {
    if (status.ok()) status = WriteChanges(*each, *database_->Store(each->store));
    (*manifest.mutable_row_counts())[each->store] = each->rows;
  }
  if (status.ok() && !changes_.empty()) status = records_.RecordRows(key, *database_);
  Finish(status.ok());
  return status;
}

void RowCapture::Finish(bool saved) {
  for (const std::shared_ptr<RowChanges>& each : std::exchange(changes_, {})) {
    each->pin->Release();
    each->saved = saved;
    each->done.Notify();
  }
  database_.reset();
}

absl::StatusOr<std::unique_ptr<ChunkSource>> ReadRecordRows(RowSpace& space,
                                                            storage::RecordStore& records,
                                                            const std::string& key,
                                                            const stored::Manifest& manifest,
                                                            std::unique_ptr<ChunkSource> chunks) {
  auto rows = std::make_unique<RecordRows>();
  ASSIGN_OR_RETURN(rows->tables, TableSet::OpenRecord(space, records, key, manifest));
  rows->pinned = rows->tables->PinAfter(std::move(chunks));
  return rows;
}

absl::StatusOr<std::unique_ptr<TableSet>> TableSet::OpenRecord(RowSpace& space,
                                                               storage::RecordStore& records,
                                                               const std::string& key,
                                                               const stored::Manifest& manifest) {
  auto tables = std::make_unique<TableSet>(space, records);
  tables->read_only_ = true;
  for (int index = 0; index < manifest.tensors_size(); ++index) {
    if (manifest.tensors(index).role() != v1::ROLE_TABLE) continue;
    v1::Tensor spec = manifest.tensors(index);
    spec.set_device(v1::DEVICE_DISK);
    spec.mutable_table()->set_cache_bytes(uint64_t{4} << 20);
    tables->Add(index, spec);
  }
  tables->SetStep(manifest.model().rounds().step());
  RETURN_IF_ERROR(tables->Open(key, manifest));
  return tables;
}

void TableSet::Add(uint32_t index, const v1::Tensor& spec) {
  const Table& table = tables_.try_emplace(index, space_, index, spec).first->second;
  for (RowMap* map : table.maps()) {
    maps_.push_back(map);
    if (database_) map->Attach(*database_);
  }
}

bool TableSet::in_memory() const {
  return std::ranges::none_of(tables_, [](const auto& each) { return each.second.on_disk(); });
}

absl::Status TableSet::OpenDatabase(const std::string& key) {
  storage::RowUse use{.read_only = read_only_, .paged = !in_memory()};
  if (use.paged && !read_only_) use.lent_bytes = (lent_ = space_.ReserveForDatabases())->bytes();
  ASSIGN_OR_RETURN(database_, records_.OpenRows(key, use));
  for (RowMap* map : maps_) map->Attach(*database_);
  return absl::OkStatus();
}

void TableSet::EnsureDatabase() {
  if (!database_ && !empty()) STEPWELL_CHECK(OpenDatabase("").ok());
}

absl::Status TableSet::Open(const std::string& key, const stored::Manifest& manifest) {
  if (empty()) return absl::OkStatus();
  RETURN_IF_ERROR(OpenDatabase(key));
  for (const auto& [index, table] : tables_) {
    for (RowMap* map : table.maps()) {
      RETURN_IF_ERROR(Annotate(map->Load(manifest, table.OldestLive(now_)), table.description()));
    }
  }
  return absl::OkStatus();
}

// Once a third of the files would be old versions, writing all the rows into a new database takes
// less time and disk than a compaction.
bool TableSet::ShouldRewrite() const {
  constexpr uint64_t kSlack = uint64_t{4} << 20;
  return database_ && in_memory() &&
         database_->file_bytes() + Sum(&RowMap::unsaved_bytes) >
             Sum(&RowMap::disk_bytes) / 2 * 3 + kSlack;
}

std::unique_ptr<RowCapture> TableSet::Capture() {
  const auto replaced = ShouldRewrite() ? std::exchange(database_, nullptr) : nullptr;
  EnsureDatabase();
  std::vector<std::shared_ptr<RowChanges>> changes;
  changes.reserve(maps_.size());
  for (RowMap* map : maps_) changes.push_back(map->Capture());
  return std::make_unique<RowCapture>(records_, database_, replaced, std::move(changes));
}

uint64_t TableSet::unsaved_bytes() const {
  return Sum(ShouldRewrite() ? &RowMap::disk_bytes : &RowMap::unsaved_bytes);
}

absl::Status TableSet::OnTable(const RowBatch& batch, absl::FunctionRef<absl::Status(Table&)> act) {
  const auto found = tables_.find(batch.shape().table);
  if (found == tables_.end()) return StateLost("a batch of rows is for no table of the model");
  return Annotate(act(found->second), found->second.description());
}

absl::Status TableSet::RetryWithMoreRoom(absl::FunctionRef<absl::Status()> attempt) {
  if (absl::Status status = attempt(); !absl::IsResourceExhausted(status)) return status;
  RETURN_IF_ERROR(EmptyCaches());
  for (auto& [index, table] : tables_) {
    if (!table.on_disk()) RETURN_IF_ERROR(table.Sweep(SIZE_MAX, now_));
  }
  return attempt();
}

bool TableSet::GiveWay() {
  const uint64_t before = memory_bytes();
  EmptyCaches().IgnoreError();
  return memory_bytes() < before;
}

absl::Status TableSet::EmptyCaches() {
  for (RowMap* map : maps_) RETURN_IF_ERROR(map->EmptyCache());
  return absl::OkStatus();
}

absl::StatusOr<TableSet::Plan> TableSet::Prepare(std::span<const BufferRef> batches,
                                                 Purpose purpose) {
  EnsureDatabase();
  std::vector<RowBatch> parsed;
  for (const BufferRef& buffer : batches) {
    ASSIGN_OR_RETURN(RowBatch batch, RowBatch::Parse(buffer));
    parsed.push_back(std::move(batch));
  }
  absl::StatusOr<Plan> plan;
  RETURN_IF_ERROR(RetryWithMoreRoom([&] { return (plan = MakePlan(parsed, purpose)).status(); }));
  return plan;
}

absl::StatusOr<TableSet::Plan> TableSet::MakePlan(std::span<const RowBatch> batches,
                                                  Purpose purpose) {
  std::map<uint32_t, size_t> rows_by_table;
  for (const RowBatch& batch : batches) rows_by_table[batch.shape().table] += batch.size();
  Plan plan;
  for (const RowBatch& batch : batches) {
    RETURN_IF_ERROR(OnTable(batch, [&](Table& table) {
      if (const auto first = rows_by_table.extract(batch.shape().table)) {
        // At this pace, no more than half of the room is ever held by rows that have expired.
        RETURN_IF_ERROR(table.Sweep(2 * first.mapped() + 256, now_));
      }
      ASSIGN_OR_RETURN(Table::Held held, purpose == Purpose::kStep ? table.PrepareStep(batch, now_)
                                                                   : table.PrepareWrite(batch));
      plan.push_back(std::move(held));
      return absl::OkStatus();
    }));
  }
  return plan;
}

void TableSet::Admit(Plan& plan) {
  for (Table::Held& held : plan) tables_.at(held.batch.shape().table).Admit(held, now_);
}

bool TableSet::Step(const Table::Held& held, Table::Stepper stepper) const {
  return tables_.at(held.batch.shape().table).Step(held, stepper);
}

void TableSet::Write(const Plan& plan) {
  for (const Table::Held& held : plan) tables_.at(held.batch.shape().table).Write(held, now_);
}

absl::StatusOr<std::vector<RowBatch>> TableSet::LookUp(std::span<const RowBatch> ids,
                                                       v1::Rows::Form form) {
  EnsureDatabase();
  std::vector<RowBatch> found;
  RETURN_IF_ERROR(RetryWithMoreRoom([&] {
    found.clear();
    for (std::span<const RowBatch> rest = ids; !rest.empty();) {
      size_t run = 1;
      while (run < rest.size() && rest[run].shape().table == rest.front().shape().table) ++run;
      RETURN_IF_ERROR(OnTable(rest.front(), [&](Table& table) {
        return table.LookUp(rest.first(run), form, now_, found);
      }));
      rest = rest.subspan(run);
    }
    return absl::OkStatus();
  }));
  return found;
}

std::unique_ptr<ChunkSource> TableSet::PinAfter(std::unique_ptr<ChunkSource> chunks) {
  if (empty()) return chunks;
  EnsureDatabase();
  std::vector<std::shared_ptr<RowPin>> pins;
  for (const auto& [index, table] : tables_) {
    for (RowMap* map : table.maps()) pins.push_back(map->Pin(table.OldestLive(now_)));
  }
  return std::make_unique<PinnedRows>(std::move(chunks), std::move(pins));
}

void TableSet::RevokePinsIdleSince(absl::Time cutoff) {
  for (RowMap* map : maps_) map->RevokePinsIdleSince(cutoff);
}

uint64_t TableSet::Sum(uint64_t (RowMap::*figure)() const) const {
  uint64_t total = 0;
  for (const RowMap* map : maps_) total += (map->*figure)();
  return total;
}

std::vector<v1::TableStatus> TableSet::Status() const {
  std::vector<v1::TableStatus> statuses;
  statuses.reserve(tables_.size());
  for (const auto& [index, table] : tables_) statuses.push_back(table.Status());
  return statuses;
}

}  // namespace stepwell::server
