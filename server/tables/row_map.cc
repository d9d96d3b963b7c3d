#include "server/tables/row_map.h"

#include <algorithm>
#include <utility>

#include "base/copy.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/tables/shortages.h"

namespace stepwell::server {
namespace {

// A row's cost besides its record: its Use, and its place in an index that is doubling.
constexpr uint64_t kRowOverhead = 64;
// A row's cost on disk besides its record: its key, and its share of blocks, indexes and filters.
constexpr uint64_t kStoredRowOverhead = 24;
constexpr uint8_t kMostHeat = 7;
constexpr size_t kLookAhead = 16;
// The most rows that are changed under one hold of the lock, so that no reader waits long.
constexpr size_t kRowsUnderLock = 2048;
// Deferred only if the system has no thread to give.
constexpr std::launch kInBackground = std::launch::async | std::launch::deferred;

void SortDistinct(std::vector<int64_t>& ids) {
  std::ranges::sort(ids);
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
}

}  // namespace

RowMap::RowMap(RowSpace& space, absl::Mutex& readers, uint32_t store, size_t row_bytes)
    : space_(space),
      readers_(readers),
      store_number_(store),
      memory_(space.budget),
      cache_share_(space.cache_share),
      pages_(sizeof(Record) + row_bytes) {}

RowMap::~RowMap() { RevokePinsIdleSince(absl::InfiniteFuture()); }

void RowMap::Attach(storage::RowDatabase& database) {
  SettleCapture(/*wait=*/true);
  dirty_count_ = (dirty_ |= stored_).count();
  stored_.reset();
  erased_.clear();
  const absl::MutexLock lock(&readers_);
  store_ = database.Store(store_number_);
}

absl::Status RowMap::Load(uint64_t rows) {
  size_ = rows;
  return on_disk_ ? absl::OkStatus() : ReadAll();
}

// Reads every stored row into the cache, which must be empty.
absl::Status RowMap::ReadAll() {
  RETURN_IF_ERROR(MakeRoomInMemory(size_));
  {
    const absl::MutexLock lock(&readers_);
    slots_.reserve(size_);
  }
  std::ranges::sort(free_, std::greater<>());
  bool sound = true;
  std::vector<uint32_t> filled;
  const auto load = [&](std::span<const std::byte> record) {
    sound &= record.size() == pages_.record_bytes() && !free_.empty();
    if (!sound) return;
    CopyBlock(record, pages_.bytes(filled.emplace_back(free_.back())).data());
    stored_[filled.back()] = uses_[filled.back()].taken = true;
    free_.pop_back();
  };
  const std::unique_ptr<storage::RowStore::View> view = store_->Freeze();
  uint64_t position = 0;
  for (bool more = true; more && sound; filled.clear()) {
    const absl::StatusOr<bool> scanned = view->Scan(position, kRowsUnderLock, load);
    const absl::MutexLock lock(&readers_);
    for (const uint32_t slot : filled) slots_[pages_[slot].id] = slot;
    ASSIGN_OR_RETURN(more, scanned);
  }
  if (sound && slots_.size() == size_) return absl::OkStatus();
  return StateLost("its record does not have the ", size_, " rows of their size that it should");
}

absl::Status RowMap::MoveToDisk(uint64_t cache_bytes) {
  if (on_disk_ && cache_bytes == cache_bytes_) return absl::OkStatus();
  SettleCapture(/*wait=*/true);
  if (!erased_.empty()) RETURN_IF_ERROR(store_->Erase(erased_));
  erased_ = {};
  cache_bytes_ = cache_bytes;
  {
    const absl::MutexLock lock(&readers_);
    on_disk_ = true;
  }
  return EmptyCache();
}

absl::Status RowMap::MoveToMemory() {
  if (!on_disk_) return absl::OkStatus();
  RETURN_IF_ERROR(EmptyCache());
  if (absl::Status read = ReadAll(); !read.ok()) {
    EmptyCache().IgnoreError();  // No row has changed, so it writes none.
    return read;
  }
  const absl::MutexLock lock(&readers_);
  on_disk_ = false;
  return absl::OkStatus();
}

uint64_t RowMap::MemoryFor(uint64_t rows) const {
  const uint64_t pages = (rows + pages_.per_page() - 1) / pages_.per_page();
  return pages * (RowPages::kPageBytes + pages_.per_page() * kRowOverhead);
}

std::shared_ptr<RowChanges> RowMap::Capture() {
  SettleCapture(/*wait=*/true);
  ReleaseAll();
  auto changes = std::make_shared<RowChanges>();
  changes->store = store_number_;
  changes->rows = size_;
  changes->bytes = unsaved_bytes();
  changes->all_bytes = disk_bytes();
  changes->erased = std::exchange(erased_, {});
  changes->pin =
      pins_.emplace_back(std::make_shared<RowPin>(space_, RowPin::Source{pages_, dirty_}));
  stored_ |= dirty_;
  captured_.swap(dirty_);
  dirty_count_ = 0;
  return capture_ = changes;
}

void RowMap::SettleCapture(bool wait) {
  if (!capture_ || !(wait || capture_->done.HasBeenNotified())) return;
  capture_->done.WaitForNotification();
  if (!capture_->saved) {
    dirty_count_ = (dirty_ |= captured_).count();
    erased_.insert(erased_.end(), capture_->erased.begin(), capture_->erased.end());
  }
  captured_.reset();
  std::erase(pins_, std::exchange(capture_, nullptr)->pin);
}

uint64_t RowMap::disk_bytes() const { return bytes() + size_ * kStoredRowOverhead; }

uint64_t RowMap::unsaved_bytes() const {
  const uint64_t each = pages_.record_bytes() + kStoredRowOverhead;
  const bool failed = capture_ && capture_->done.HasBeenNotified() && !capture_->saved;
  if (!failed) return dirty_count_ * each + erased_.size() * kStoredRowOverhead;
  return (dirty_ | captured_).count() * each +
         (erased_.size() + capture_->erased.size()) * kStoredRowOverhead;
}

std::vector<uint32_t> RowMap::Find(std::span<const int64_t> ids) const {
  std::vector<uint32_t> slots(ids.size(), kNoSlot);
  if (slots_.empty()) return slots;
  for (size_t i = 0; i < ids.size(); ++i) {
    if (i + kLookAhead < ids.size()) slots_.prefetch(ids[i + kLookAhead]);
    if (const auto found = slots_.find(ids[i]); found != slots_.end()) slots[i] = found->second;
  }
  return slots;
}

absl::StatusOr<RowMap::Located> RowMap::Locate(std::span<const int64_t> ids, bool counted) const {
  const std::vector<uint32_t> slots = Find(ids);
  Located located{.records = std::vector<const Record*>(ids.size())};
  std::vector<int64_t> missing;
  for (size_t i = 0; i < ids.size(); ++i) {
    if (slots[i] != kNoSlot) {
      located.records[i] = &pages_[slots[i]];
    } else if (on_disk_) {
      missing.push_back(ids[i]);
    }
  }
  if (counted && on_disk_) hits_ += ids.size() - missing.size();
  if (missing.empty()) return located;

  SortDistinct(missing);
  if (counted) misses_ += missing.size();
  const size_t words = pages_.record_bytes() / sizeof(int64_t);
  located.copies.assign(missing.size() * words, kNeverTouched);
  const auto copy = [&](size_t index) { return &located.copies[index * words]; };
  RETURN_IF_ERROR(ReadFromStore(
      missing, [&](size_t index) { return reinterpret_cast<std::byte*>(copy(index)); }));
  for (size_t i = 0; i < ids.size(); ++i) {
    if (slots[i] != kNoSlot) continue;
    const size_t index = std::ranges::lower_bound(missing, ids[i]) - missing.begin();
    located.records[i] = reinterpret_cast<const Record*>(copy(index));
  }
  return located;
}

absl::StatusOr<std::vector<uint32_t>> RowMap::Acquire(std::span<const int64_t> ids, Intent intent) {
  const bool writing = intent != Intent::kRead;
  std::vector<uint32_t> slots = Find(ids);
  SettleCapture(/*wait=*/false);

  std::vector<int64_t> missing;
  bool any_leaving = false;
  for (size_t i = 0; i < ids.size(); ++i) {
    if (slots[i] == kNoSlot) {
      missing.push_back(ids[i]);
    } else if (on_disk_) {
      Use& use = uses_[slots[i]];
      // A row is looked up and then stepped, and that is one use.
      if (!writing && use.heat < kMostHeat) ++use.heat;
      use.round = round_;
      any_leaving |= use.leaving;
    }
  }
  if (on_disk_) {
    hits_ += ids.size() - missing.size();
    SortDistinct(missing);  // So that the store reads neighbours together.
  }
  if (intent == Intent::kWriteIfPresent) RETURN_IF_ERROR(KeepStored(missing));
  // If that write failed, its rows are still here, and the next to need room reports the cause.
  if (any_leaving || !missing.empty()) FinishEviction().IgnoreError();

  if (!missing.empty()) {
    RETURN_IF_ERROR(AssignSlots(missing, intent));
    for (size_t i = 0; i < ids.size(); ++i) {
      if (slots[i] != kNoSlot) continue;
      if (const auto found = slots_.find(ids[i]); found != slots_.end()) slots[i] = found->second;
    }
  }
  if (!writing) return slots;
  Preserve(slots);
  for (const uint32_t slot : slots) {
    if (slot != kNoSlot) MarkDirty(slot);
  }
  return slots;
}

absl::Status RowMap::KeepStored(std::vector<int64_t>& ids) const {
  std::vector<int64_t> kept;
  if (on_disk_ && size_ > 0) {
    RETURN_IF_ERROR(store_->Read(ids, [&](size_t index, std::span<const std::byte> /*record*/) {
      kept.push_back(ids[index]);
    }));
  }
  ids = std::move(kept);
  return absl::OkStatus();
}

// Gives each id a slot, or none of them.
absl::Status RowMap::AssignSlots(std::span<const int64_t> ids, Intent intent) {
  RETURN_IF_ERROR(MakeRoom(ids.size()));
  const std::vector<uint32_t> slots(free_.rbegin(), free_.rbegin() + std::ssize(ids));
  for (size_t i = 0; i < ids.size(); ++i) {
    if (i + kLookAhead < ids.size()) pages_[slots[i + kLookAhead]].Prefetch(sizeof(Record));
    // Padding would otherwise carry a part of another row to the disk.
    std::ranges::fill(pages_.bytes(slots[i]).last(sizeof(int64_t)), std::byte());
    pages_[slots[i]] = {.id = ids[i]};
  }
  if (on_disk_) {
    misses_ += ids.size();
    RETURN_IF_ERROR(
        ReadFromStore(ids, [&](size_t index) { return pages_.bytes(slots[index]).data(); }));
  }
  free_.resize(free_.size() - slots.size());
  for (size_t first = 0; first < ids.size(); first += kRowsUnderLock) {
    const absl::MutexLock lock(&readers_);
    for (size_t i = first; i < std::min(ids.size(), first + kRowsUnderLock); ++i) {
      if (!slots_.emplace(ids[i], slots[i]).second) {  // The id was given twice.
        free_.push_back(slots[i]);
        continue;
      }
      uses_[slots[i]] = {.round = round_, .taken = true};
      stored_[slots[i]] = pages_[slots[i]].exists();
      if (intent != Intent::kRead) maybe_empty_.push_back(slots[i]);
    }
  }
  full_ = full_ && !AddPage(/*beyond_cache=*/false);  // Others may have given memory back.
  // The next call will probably need about as many slots, so they are freed in the background until
  // then.
  const size_t wanted = full_ ? std::min(ids.size() + ids.size() / 8, uses_.size() / 16) : 0;
  if (wanted > free_.size()) BeginEviction(wanted - free_.size(), kInBackground);
  return absl::OkStatus();
}

// Copies each record that the store has to its `place`.
absl::Status RowMap::ReadFromStore(std::span<const int64_t> ids,
                                   absl::FunctionRef<std::byte*(size_t index)> place) const {
  constexpr size_t kReadsAtOnce = 64;
  std::vector<absl::Status> results((ids.size() + kReadsAtOnce - 1) / kReadsAtOnce);
  space_.for_each(results.size(), [&](size_t task) {
    absl::Status& result = results[task];
    const size_t first = task * kReadsAtOnce;
    const auto found = [&](size_t index, std::span<const std::byte> record) {
      if (record.size() == pages_.record_bytes()) {
        CopyBlock(record, place(first + index));
      } else {
        result = StateLost("a stored row has the wrong size");
      }
    };
    result.Update(
        store_->Read(ids.subspan(first, std::min(kReadsAtOnce, ids.size() - first)), found));
  });
  for (const absl::Status& result : results) RETURN_IF_ERROR(result);
  return absl::OkStatus();
}

absl::Status RowMap::MakeRoom(size_t slots) {
  while (on_disk_ && free_.size() < slots) {
    full_ = !AddPage(/*beyond_cache=*/false);
    if (!full_) continue;
    RETURN_IF_ERROR(Evict(slots - free_.size()));
    break;
  }
  return MakeRoomInMemory(slots);
}

absl::Status RowMap::MakeRoomInMemory(size_t slots) {
  while (free_.size() < slots) {
    if (AddPage(/*beyond_cache=*/true)) continue;
    return ShortOfMemory("it has ", FormatBytes(memory_.bytes()),
                         " of memory, and there is no more; ", kRaiseMemoryLimit, ", or ",
                         on_disk_ ? "keep it on disk and use fewer rows at once"
                                  : "delete rows, give it max_rows, or put the table on disk");
  }
  return absl::OkStatus();
}

bool RowMap::AddPage(bool beyond_cache) {
  const uint64_t bytes = MemoryFor(1);
  if (pages_.size() + pages_.per_page() >= kNoSlot) return false;
  if (beyond_cache) {
    if (!memory_.TryGrow(bytes)) return false;
  } else if (space_.CachesAreClaimed()) {
    return false;
  } else if (cache_bytes_ > 0) {
    if (memory_.bytes() + bytes > cache_bytes_) return false;
    if (!space_.TryGrowIntoSpare(memory_, bytes)) return false;
  } else {
    if (!cache_share_.TryGrow(bytes)) return false;
    if (!space_.TryGrowIntoSpare(memory_, bytes)) {
      cache_share_.ShrinkTo(cache_share_.bytes() - bytes);
      return false;
    }
  }
  {
    const absl::MutexLock lock(&readers_);
    pages_.AddPage(space_.device);
  }
  for (size_t slot = pages_.size(); slot > uses_.size();) free_.push_back(--slot);
  Resize(pages_.size());
  return true;
}

void RowMap::Resize(size_t slots) {
  uses_.resize(slots);
  for (SlotSet* set : {&dirty_, &captured_, &stored_}) set->resize(slots);
}

// Moves the rows from slot `end` on into the holes before it, and frees their pages.
void RowMap::ShrinkTo(size_t end) {
  std::erase_if(free_, [&](uint32_t slot) { return slot >= end; });
  for (size_t next = end; next < uses_.size();) {
    std::vector<uint32_t> moving;
    for (; next < uses_.size() && moving.size() < kRowsUnderLock; ++next) {
      if (uses_[next].taken) moving.push_back(next);
    }
    Preserve(moving);
    const absl::MutexLock lock(&readers_);
    for (const uint32_t from : moving) {
      const uint32_t to = slots_[pages_[from].id] = free_.back();
      free_.pop_back();
      CopyBlock(pages_.bytes(from), pages_.bytes(to).data());
      uses_[to] = uses_[from];
      for (SlotSet* set : {&dirty_, &captured_, &stored_}) (*set)[to] = (*set)[from];
    }
  }
  Resize(end);
  uses_.shrink_to_fit();
  free_.shrink_to_fit();
  memory_.ShrinkTo(MemoryFor(end));
  const absl::MutexLock lock(&readers_);
  pages_.Truncate(end);
  slots_.rehash(0);
}

// Frees `count` slots, or all that are not held. If that takes changed rows, it waits for a
// capture.
absl::Status RowMap::Evict(size_t count) {
  const size_t wanted = free_.size() + count;
  BeginEviction(count, std::launch::deferred);
  RETURN_IF_ERROR(FinishEviction());
  if (!capture_ || free_.size() >= wanted || slots_.empty()) return absl::OkStatus();
  SettleCapture(/*wait=*/true);
  BeginEviction(wanted - free_.size(), std::launch::deferred);
  return FinishEviction();
}

// The clock algorithm with counters, which keeps the few rows that most steps use through any flood
// of rare ones. It chooses fewer than `count` if the other rows are held.
void RowMap::ChooseVictims(size_t count) {
  for (size_t passed = 0; leaving_.size() < count && passed < uses_.size(); ++passed) {
    eviction_hand_ = eviction_hand_ + 1 < uses_.size() ? eviction_hand_ + 1 : 0;
    Use& use = uses_[eviction_hand_];
    if (!use.taken || use.leaving || use.round == round_) continue;
    if (capture_ && (dirty_[eviction_hand_] || captured_[eviction_hand_])) continue;
    passed = 0;
    if (use.heat > 0) {
      --use.heat;
    } else {
      use.leaving = true;
      leaving_.push_back(eviction_hand_);
    }
  }
}

// Chooses rows to leave, and starts to write those that have changed. None may be leaving already.
void RowMap::BeginEviction(size_t count, std::launch how) {
  ChooseVictims(count);
  std::vector<storage::RowStore::Row> changed;
  for (size_t i = 0; i < leaving_.size(); ++i) {
    if (i + kLookAhead < leaving_.size()) pages_[leaving_[i + kLookAhead]].Prefetch(sizeof(Record));
    const uint32_t slot = leaving_[i];
    if (!dirty_[slot]) continue;
    const Record& record = pages_[slot];
    if (record.exists()) {
      changed.push_back({record.id, pages_.bytes(slot)});
    } else if (stored_[slot]) {
      changed.push_back({record.id, {}});
    }
  }
  if (changed.empty()) return;
  write_back_ = std::async(how, [&store = *store_, rows = std::move(changed)]() mutable {
    std::ranges::sort(rows, {}, &storage::RowStore::Row::id);
    return store.Write(rows);
  });
}

// Waits for the write, and frees the slots that nobody has held since. If it failed, all rows stay.
absl::Status RowMap::FinishEviction() {
  const absl::Status written = write_back_.valid() ? write_back_.get() : absl::OkStatus();
  std::vector<uint32_t> slots = std::exchange(leaving_, {});
  for (const uint32_t slot : slots) uses_[slot].leaving = false;
  RETURN_IF_ERROR(written);
  for (const uint32_t slot : slots) stored_[slot] |= dirty_[slot];
  std::erase_if(slots, [&](uint32_t slot) { return uses_[slot].round == round_; });
  Free(slots);
  return absl::OkStatus();
}

void RowMap::SetHead(uint32_t slot, int64_t touched, int64_t changed) {
  Record& record = pages_[slot];
  size_ -= record.exists() ? 1 : 0;
  record.touched = touched;
  record.changed = changed;
  size_ += record.exists() ? 1 : 0;
  if (!record.exists()) maybe_empty_.push_back(slot);
}

void RowMap::ReleaseAll() {
  ++round_;
  std::vector<uint32_t> empty = std::exchange(maybe_empty_, {});
  // On disk, the slot of a deleted row has to hide the stored one until it is written back.
  std::erase_if(empty, [&](uint32_t slot) {
    return pages_[slot].exists() || (stored_[slot] && on_disk_) ||
           !std::exchange(uses_[slot].taken, false);
  });
  for (const uint32_t slot : empty) {
    if (stored_[slot]) erased_.push_back(pages_[slot].id);
  }
  Free(empty);
  const size_t per_page = pages_.per_page();
  const size_t needed = (slots_.size() + per_page - 1) / per_page * per_page;
  if (!on_disk_ && needed + std::max(needed / 2, 4 * per_page) <= uses_.size()) ShrinkTo(needed);
}

absl::Status RowMap::EmptyCache() {
  ReleaseAll();
  if (!on_disk_) return absl::OkStatus();
  FinishEviction().IgnoreError();  // Its rows are tried again.
  while (!slots_.empty()) RETURN_IF_ERROR(Evict(4 * size_t{pages_.per_page()}));
  if (!uses_.empty()) ShrinkTo(0);
  full_ = false;
  cache_share_.ShrinkTo(0);
  return absl::OkStatus();
}

void RowMap::Free(std::span<const uint32_t> slots) {
  Preserve(slots);
  for (size_t first = 0; first < slots.size(); first += kRowsUnderLock) {
    const absl::MutexLock lock(&readers_);
    for (size_t i = first; i < std::min(slots.size(), first + kRowsUnderLock); ++i) {
      if (i + 2 * kLookAhead < slots.size()) {
        pages_[slots[i + 2 * kLookAhead]].Prefetch(sizeof(Record));
        slots_.prefetch(pages_[slots[i + kLookAhead]].id);
      }
      slots_.erase(pages_[slots[i]].id);
    }
  }
  for (const uint32_t slot : slots) {
    uses_[slot] = {};
    dirty_count_ -= dirty_.test_set(slot, false) ? 1 : 0;
    captured_[slot] = stored_[slot] = false;
    free_.push_back(slot);
  }
}

absl::StatusOr<bool> RowMap::Sweep(size_t count, IsDead dead, Farewell farewell) {
  bool toured = false;
  for (size_t left = std::min(count, uses_.size()); left > 0;) {
    std::vector<uint32_t> slots;
    std::vector<Record> heads;
    for (; left > 0 && slots.size() < kRowsUnderLock; --left) {
      sweep_hand_ = sweep_hand_ + 1 < uses_.size() ? sweep_hand_ + 1 : 0;
      toured |= sweep_hand_ == 0;
      if (sweep_hand_ + kLookAhead < uses_.size()) {
        pages_[sweep_hand_ + kLookAhead].Prefetch(sizeof(Record));
      }
      if (!uses_[sweep_hand_].taken || uses_[sweep_hand_].leaving) continue;
      const Record& record = pages_[sweep_hand_];
      if (!record.exists() || !dead(record)) continue;
      slots.push_back(sweep_hand_);
      heads.push_back(record);
    }
    if (slots.empty()) continue;
    farewell(heads);
    Preserve(slots);
    const absl::MutexLock lock(&readers_);
    for (const uint32_t slot : slots) {
      Erase(slot);
      MarkDirty(slot);
    }
  }
  if (!maybe_empty_.empty()) ReleaseAll();
  if (!on_disk_) return toured;
  SettleCapture(/*wait=*/false);
  return capture_ ? false : SweepStore(count, dead, farewell);
}

absl::StatusOr<bool> RowMap::SweepStore(size_t count, IsDead dead, Farewell farewell) {
  std::vector<Record> heads;
  std::vector<int64_t> ids;
  const auto inspect = [&](std::span<const std::byte> bytes) {
    const Record head = Record::HeadOf(bytes);
    if (!dead(head) || slots_.contains(head.id)) return;
    heads.push_back(head);
    ids.push_back(head.id);
  };
  ASSIGN_OR_RETURN(const bool more, store_->Freeze()->Scan(sweep_position_, count, inspect));
  if (!more) sweep_position_ = 0;
  // A head that is kept elsewhere must not be here as well, should the write fail.
  for (size_t first = 0; first < ids.size(); first += kRowsUnderLock) {
    const size_t part = std::min(kRowsUnderLock, ids.size() - first);
    RETURN_IF_ERROR(store_->Erase(std::span(ids).subspan(first, part)));
    farewell(std::span(heads).subspan(first, part));
    size_ -= part;
  }
  return !more;
}

absl::Status RowMap::ForEachHead(absl::FunctionRef<void(const Record&)> visit) const {
  for (uint32_t slot = 0; slot < uses_.size(); ++slot) {
    if (uses_[slot].taken && pages_[slot].exists()) visit(pages_[slot]);
  }
  if (!on_disk_) return absl::OkStatus();
  const auto inspect = [&](std::span<const std::byte> bytes) {
    if (const Record head = Record::HeadOf(bytes); !slots_.contains(head.id)) visit(head);
  };
  uint64_t position = 0;
  return store_->Freeze()->Scan(position, SIZE_MAX, inspect).status();
}

std::shared_ptr<RowPin> RowMap::Pin(RowPin::Wanted wanted) {
  // A row that has left since may be in any file, however old.
  const RowSelection& rows = wanted.selection;
  const int64_t unwanted_until = rows.then == rows.now ? rows.since : kNoStep;
  RowPin::Source source{pages_, dirty_ | (on_disk_ ? captured_ : stored_),
                        on_disk_ ? store_->Freeze(unwanted_until) : nullptr};
  RevokePinsIdleSince(absl::InfinitePast());  // Which forgets those that are done.
  return pins_.emplace_back(std::make_shared<RowPin>(space_, std::move(source), std::move(wanted)));
}

void RowMap::RevokePinsIdleSince(absl::Time cutoff) {
  for (const std::shared_ptr<RowPin>& pin : pins_) pin->RevokeIfIdleSince(cutoff);
  std::erase_if(pins_, [](const std::shared_ptr<RowPin>& pin) { return !pin->watching(); });
}

void RowMap::Preserve(std::span<const uint32_t> slots) {
  for (const std::shared_ptr<RowPin>& pin : pins_) pin->Preserve(slots);
}

}  // namespace stepwell::server
