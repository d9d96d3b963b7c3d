#include "server/tables/row_pin.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"

namespace stepwell::server {
namespace {

// So much may be set aside even with no memory to spare, so that a reader who keeps up goes on.
constexpr size_t kFreeSetAsideBytes = size_t{4} << 20;

}  // namespace

RowPin::RowPin(RowSpace& space, Source source, std::optional<Wanted> wanted)
    : space_(space),
      wanted_(std::move(wanted)),
      record_bytes_(source.pages.record_bytes()),
      batch_rows_(source.pages.per_page()),
      pages_(std::move(source.pages)),
      owed_(std::move(source.owed)),
      stored_(std::move(source.stored)),
      has_store_(stored_ != nullptr),
      writer_(space.device, wanted_ ? wanted_->shape : RowBatch::Shape()),
      left_(space.device, {wanted_ ? wanted_->shape.table : 0, v1::Rows::FORM_IDS}) {}

void RowPin::Preserve(std::span<const uint32_t> slots) {
  const absl::MutexLock lock(&mu_);
  for (const uint32_t slot : slots) {
    if (slot >= owed_.size() || !owed_[slot]) continue;
    const size_t block_bytes = batch_rows_ * record_bytes_;
    if (set_aside_.empty() || set_aside_.back().records.size() == block_bytes) {
      MemoryBudget::Reservation memory(space_.budget);
      if (!space_.TryGrowIntoSpare(memory, block_bytes) &&
          set_aside_.size() * block_bytes > kFreeSetAsideBytes) {
        if (wanted_) ReleaseLocked();
        awaited_ = true;
        mu_.Await(absl::Condition(this, &RowPin::Drained));
        awaited_ = false;
        if (slot >= owed_.size() || !owed_[slot]) continue;
      }
      set_aside_.push_back({.memory = std::move(memory)});
      set_aside_.back().records.reserve(block_bytes);
    }
    const std::span<const std::byte> record = pages_.bytes(slot);
    std::vector<std::byte>& records = set_aside_.back().records;
    records.insert(records.end(), record.begin(), record.end());
    owed_[slot] = false;
  }
}

void RowPin::RevokeIfIdleSince(absl::Time cutoff) {
  const absl::MutexLock lock(&mu_);
  if (wanted_ && last_read_ < cutoff) ReleaseLocked();
}

bool RowPin::watching() const {
  const absl::MutexLock lock(&mu_);
  return !owed_.empty() || stored_ != nullptr;
}

void RowPin::Renew() {
  const absl::MutexLock lock(&mu_);
  last_read_ = absl::Now();
}

void RowPin::Release() {
  const absl::MutexLock lock(&mu_);
  ReleaseLocked();
}

void RowPin::ReleaseLocked() {
  // A reader that has already taken every row loses nothing, and so gets no error.
  released_ |= !owed_.empty() || !set_aside_.empty() || stored_ != nullptr;
  pages_.Truncate(0);
  owed_.clear();
  set_aside_.clear();
  stored_.reset();
}

absl::Status RowPin::CheckHeld() const {
  if (!released_) return absl::OkStatus();
  return Unavailable("this read fell too far behind the training, and the rows that it held were ",
                     "released; read again");
}

absl::StatusOr<bool> RowPin::ReadMemory(std::vector<RowBatch>& out) {
  const absl::MutexLock lock(&mu_);
  RETURN_IF_ERROR(CheckHeld());
  if (!set_aside_.empty()) {
    const std::span<const std::byte> records = set_aside_.front().records;
    for (size_t first = 0; first < records.size(); first += record_bytes_) {
      Emit(records.subspan(first, record_bytes_), /*from_store=*/false);
    }
    set_aside_.pop_front();
  } else {
    for (size_t taken = 0; taken < batch_rows_ && next_slot_ < owed_.size(); ++next_slot_) {
      if (!owed_[next_slot_]) continue;
      if (next_slot_ + 8 < owed_.size()) pages_[next_slot_ + 8].Prefetch(sizeof(Record));
      owed_[next_slot_] = false;
      Emit(pages_.bytes(next_slot_), /*from_store=*/false);
      ++taken;
    }
  }
  const bool more = next_slot_ < owed_.size() || !set_aside_.empty();
  Deliver(out, more);
  if (more) return true;
  owed_.clear();
  pages_.Truncate(0);
  return false;
}

absl::StatusOr<bool> RowPin::ReadStore(std::vector<RowBatch>& out) {
  absl::ReleasableMutexLock lock(&mu_);
  RETURN_IF_ERROR(CheckHeld());
  const std::shared_ptr<const storage::RowStore::View> stored = stored_;
  lock.Release();
  if (!stored) return false;

  constexpr size_t kBatchesAtOnce = 4;  // A scan starts with a seek in every file.
  ASSIGN_OR_RETURN(const bool more,
                   stored->Scan(position_, kBatchesAtOnce * batch_rows_,
                                [&](auto record) { Emit(record, /*from_store=*/true); }));
  Deliver(out, more);
  const absl::MutexLock relock(&mu_);
  if (!more) stored_.reset();
  return more;
}

absl::Status RowPin::WriteTo(storage::RowStore& store, uint64_t bytes) {
  using Rows = std::span<const storage::RowStore::Row>;
  std::vector<storage::RowStore::Row> rows;
  std::vector<std::byte> records;
  const auto split = [&]() -> Rows {
    rows.clear();
    ListRows(records, rows);
    return rows;
  };
  const std::vector<Owed> sorted = SortOwed();
  std::span<const Owed> rest = sorted;
  RETURN_IF_ERROR(store.WriteSorted(bytes, [&]() -> absl::StatusOr<Rows> {
    while (TakeSetAsideIfAwaited(records)) RETURN_IF_ERROR(store.Write(split()));
    TakeOwed(rest, records);
    return split();
  }));

  // Rows that steps have set aside go last, since a large file on top of a small one would soon be
  // compacted. Nothing is owed by now, so no more come.
  absl::ReleasableMutexLock lock(&mu_);
  const std::deque<SetAside> set_aside = std::exchange(set_aside_, {});
  lock.Release();
  rows.clear();
  for (const SetAside& each : set_aside) ListRows(each.records, rows);
  std::ranges::sort(rows, {}, [](const auto& row) { return static_cast<uint64_t>(row.id); });
  Rows unwritten = rows;
  return store.WriteSorted(rows.size() * record_bytes_, [&]() -> absl::StatusOr<Rows> {
    const size_t count = std::min(batch_rows_, unwritten.size());
    return std::exchange(unwritten, unwritten.subspan(count)).first(count);
  });
}

void RowPin::ListRows(std::span<const std::byte> records,
                      std::vector<storage::RowStore::Row>& rows) const {
  for (size_t first = 0; first < records.size(); first += record_bytes_) {
    const std::span<const std::byte> record = records.subspan(first, record_bytes_);
    const Record head = Record::HeadOf(record);
    rows.push_back({head.id, head.exists() ? record : record.first(0)});
  }
}

std::vector<RowPin::Owed> RowPin::SortOwed() const {
  constexpr size_t kSlotsAtOnce = 16384;  // So that no step waits long for the lock.
  std::vector<Owed> owed;
  for (size_t first = 0;; first += kSlotsAtOnce) {
    const absl::MutexLock lock(&mu_);
    if (first == 0) owed.reserve(owed_.count());
    if (first >= owed_.size()) break;
    for (uint32_t slot = first; slot < std::min(first + kSlotsAtOnce, owed_.size()); ++slot) {
      if (owed_[slot]) owed.push_back({static_cast<uint64_t>(pages_[slot].id), slot});
    }
  }
  std::ranges::sort(owed, {}, &Owed::id);
  return owed;
}

void RowPin::TakeOwed(std::span<const Owed>& rest, std::vector<std::byte>& records) {
  const absl::MutexLock lock(&mu_);
  records.clear();
  for (; !rest.empty() && records.size() < batch_rows_ * record_bytes_; rest = rest.subspan(1)) {
    if (rest.size() > 8) pages_[rest[8].slot].Prefetch(record_bytes_);
    if (!owed_.test_set(rest.front().slot, false)) continue;
    const std::span<const std::byte> record = pages_.bytes(rest.front().slot);
    records.insert(records.end(), record.begin(), record.end());
  }
}

bool RowPin::TakeSetAsideIfAwaited(std::vector<std::byte>& records) {
  const absl::MutexLock lock(&mu_);
  if (set_aside_.empty() || !awaited_) return false;
  records = std::move(set_aside_.front().records);
  set_aside_.pop_front();
  return true;
}

void RowPin::Emit(std::span<const std::byte> record, bool from_store) {
  const Record head = Record::HeadOf(record);
  if (has_store_ && !from_store) shadowed_.insert(head.id);
  if (!wanted_ || (from_store && shadowed_.contains(head.id))) return;
  if (wanted_->selection.HasChanged(head)) {
    wanted_->layout.Read(record.data() + sizeof(head), writer_.Append(head.id, head.touched));
  } else if (wanted_->selection.HasLeft(head)) {
    left_.Append(head.id);
  }
}

void RowPin::Deliver(std::vector<RowBatch>& out, bool more) {
  for (RowBatchWriter* writer : {&writer_, &left_}) more ? writer->Drain(out) : writer->Finish(out);
}

}  // namespace stepwell::server
