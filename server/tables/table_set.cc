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

}  // namespace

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
  tables_[index] = {Describe(spec), std::make_unique<Table>(space_, index, spec)};
  if (database_) tables_[index].table->Attach(*database_);
}

bool TableSet::in_memory() const {
  return std::ranges::none_of(tables_,
                              [](const auto& each) { return each.second.table->on_disk(); });
}

absl::Status TableSet::OpenDatabase(const std::string& key) {
  storage::RowUse use{.read_only = read_only_, .paged = !in_memory()};
  if (use.paged && !read_only_) use.lent_bytes = (lent_ = space_.ReserveForDatabases())->bytes();
  ASSIGN_OR_RETURN(database_, records_.OpenRows(key, use));
  for (const auto& [index, entry] : tables_) entry.table->Attach(*database_);
  return absl::OkStatus();
}

void TableSet::EnsureDatabase() {
  if (!database_ && !empty()) STEPWELL_CHECK(OpenDatabase("").ok());
}

absl::Status TableSet::Open(const std::string& key, const stored::Manifest& manifest) {
  if (empty()) return absl::OkStatus();
  RETURN_IF_ERROR(OpenDatabase(key));
  for (const auto& [index, entry] : tables_) {
    RETURN_IF_ERROR(Annotate(entry.table->Load(manifest, now_), entry.description));
  }
  return absl::OkStatus();
}

// Writing all the rows into a new database then takes less time and disk than compaction would.
bool TableSet::IsMostlyChanged() const {
  return in_memory() && Sum(&Table::unsaved_bytes) > std::max(bytes() / 2, uint64_t{4} << 20);
}

std::unique_ptr<RowCapture> TableSet::Capture() {
  const auto replaced = IsMostlyChanged() ? std::exchange(database_, nullptr) : nullptr;
  EnsureDatabase();
  std::vector<std::shared_ptr<RowChanges>> changes;
  for (const auto& [index, entry] : tables_) entry.table->Capture(changes);
  return std::make_unique<RowCapture>(records_, database_, replaced, std::move(changes));
}

uint64_t TableSet::unsaved_bytes() const {
  return std::max(Sum(&Table::unsaved_bytes), IsMostlyChanged() ? bytes() : 0);
}

absl::Status TableSet::OnTable(const RowBatch& batch, absl::FunctionRef<absl::Status(Table&)> act) {
  const auto found = tables_.find(batch.shape().table);
  if (found == tables_.end()) return StateLost("a batch of rows is for no table of the model");
  return Annotate(act(*found->second.table), found->second.description);
}

absl::Status TableSet::RetryWithMoreRoom(absl::FunctionRef<absl::Status()> attempt) {
  if (absl::Status status = attempt(); !absl::IsResourceExhausted(status)) return status;
  RETURN_IF_ERROR(EmptyCaches());
  for (const auto& [index, entry] : tables_) RETURN_IF_ERROR(entry.table->DropExpired(now_));
  return attempt();
}

bool TableSet::GiveWay() {
  const uint64_t before = memory_bytes();
  EmptyCaches().IgnoreError();
  return memory_bytes() < before;
}

absl::Status TableSet::EmptyCaches() {
  for (const auto& [index, entry] : tables_) RETURN_IF_ERROR(entry.table->EmptyCache());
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
        RETURN_IF_ERROR(table.BeginChange(first.mapped(), now_));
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
  for (Table::Held& held : plan) TableOf(held).Admit(held, now_);
}

bool TableSet::Step(const Table::Held& held, Table::Stepper stepper) const {
  return TableOf(held).Step(held, stepper);
}

void TableSet::Write(const Plan& plan) {
  for (const Table::Held& held : plan) TableOf(held).Write(held, now_);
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
  for (const auto& [index, entry] : tables_) entry.table->Pin(now_, pins);
  return std::make_unique<PinnedRows>(std::move(chunks), std::move(pins));
}

void TableSet::RevokePinsIdleSince(absl::Time cutoff) {
  for (const auto& [index, entry] : tables_) entry.table->RevokePinsIdleSince(cutoff);
}

uint64_t TableSet::Sum(uint64_t (Table::*figure)() const) const {
  uint64_t total = 0;
  for (const auto& [index, entry] : tables_) total += (*entry.table.*figure)();
  return total;
}

std::vector<v1::TableStatus> TableSet::Status() const {
  std::vector<v1::TableStatus> statuses;
  statuses.reserve(tables_.size());
  for (const auto& [index, entry] : tables_) statuses.push_back(entry.table->Status());
  return statuses;
}

}  // namespace stepwell::server
