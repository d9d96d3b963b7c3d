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
// And on disk: its key, and its share of blocks, indexes and filters.
constexpr uint64_t kStoredRowOverhead = 24;
constexpr uint8_t kMostHeat = 7;
constexpr size_t kLookAhead = 16;
// Deferred only if the system has no thread to give.
constexpr std::launch kInBackground = std::launch::async | std::launch::deferred;

}  // namespace

RowMap::RowMap(RowSpace& space, const Options& options)
    : space_(space),
      options_(options),
      memory_(space.budget),
      cache_share_(space.cache_share),
      pages_(options.shape.width) {}

RowMap::~RowMap() { RevokePinsIdleSince(absl::InfiniteFuture()); }

void RowMap::Attach(storage::RowDatabase& database) {
  SettleCapture(/*wait=*/true);
  store_ = database.Store(options_.store);
  dirty_count_ = (dirty_ |= stored_).count();
  stored_.reset();
  erased_.clear();
}

absl::Status RowMap::Load(const stored::Manifest& manifest, int64_t oldest) {
  const auto& counts = manifest.row_counts();
  const uint64_t rows = counts.contains(options_.store) ? counts.at(options_.store) : 0;
  if (options_.on_disk) {
    size_ = rows;
    return absl::OkStatus();
  }
  slots_.reserve(std::min(rows, space_.budget.limit() / (pages_.record_bytes() + kRowOverhead)));
  absl::Status status;
  const auto load = [&](std::span<const std::byte> record) {
    if (record.size() != pages_.record_bytes())
      status = StateLost("a stored row has the wrong size");
    if (!status.ok()) return;
    const Record head = Record::HeadOf(record);
    if (!head.IsLive(oldest)) return erased_.push_back(head.id);
    if (free_.empty()) status = MakeRoom(1);
    if (!status.ok()) return;
    const uint32_t slot = slots_[head.id] = free_.back();
    free_.pop_back();
    CopyBlock(record, pages_.bytes(slot).data());
    stored_[slot] = uses_[slot].taken = true;
    ++size_;
  };
  const std::unique_ptr<storage::RowStore::View> view = store_->Freeze();
  uint64_t position = 0;
  for (bool more = true; more;) {
    ASSIGN_OR_RETURN(more, view->Scan(position, /*most=*/65536, load));
    RETURN_IF_ERROR(status);
  }
  if (size_ + erased_.size() == rows) return absl::OkStatus();
  return StateLost("its record has ", size_ + erased_.size(), " rows instead of ", rows);
}

std::shared_ptr<RowChanges> RowMap::Capture() {
  SettleCapture(/*wait=*/true);
  ReleaseAll();
  auto changes = std::make_shared<RowChanges>();
  changes->store = options_.store;
  changes->rows = size_;
  changes->bytes = unsaved_bytes();
  changes->erased = std::exchange(erased_, {});
  changes->pin = pins_.emplace_back(std::make_shared<RowPin>(space_, RowPin::Source{pages_, dirty_},
                                                             options_.shape, Holder::kServer));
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
  constexpr size_t kFindsAtOnce = 2048;
  std::vector<uint32_t> slots(ids.size());
  space_.for_each((ids.size() + kFindsAtOnce - 1) / kFindsAtOnce, [&](size_t task) {
    const size_t end = std::min(ids.size(), (task + 1) * kFindsAtOnce);
    for (size_t i = task * kFindsAtOnce; i < end; ++i) {
      if (i + kLookAhead < end) slots_.prefetch(ids[i + kLookAhead]);
      const auto found = slots_.find(ids[i]);
      slots[i] = found == slots_.end() ? kNoSlot : found->second;
    }
  });
  return slots;
}

absl::StatusOr<std::vector<uint32_t>> RowMap::Acquire(std::span<const int64_t> ids, Intent intent) {
  const bool writing = intent != Intent::kRead;
  std::vector<uint32_t> slots = Find(ids);
  if (!writing && !options_.on_disk) return slots;
  SettleCapture(/*wait=*/false);

  std::vector<int64_t> missing;
  bool any_leaving = false;
  for (size_t i = 0; i < ids.size(); ++i) {
    if (slots[i] == kNoSlot) {
      missing.push_back(ids[i]);
    } else if (options_.on_disk) {
      Use& use = uses_[slots[i]];
      // A row is looked up and then stepped, and that is one use.
      if (!writing && use.heat < kMostHeat) ++use.heat;
      use.round = round_;
      any_leaving |= use.leaving;
      ++hits_;
    }
  }
  // If that write failed, its rows are still here, and the next to need room reports the cause.
  if (any_leaving || !missing.empty()) FinishEviction().IgnoreError();

  if (!missing.empty()) {
    if (options_.on_disk) {  // So that the store reads neighbours together.
      std::ranges::sort(missing);
      missing.erase(std::unique(missing.begin(), missing.end()), missing.end());
    }
    RETURN_IF_ERROR(AssignSlots(missing, intent));
    for (size_t i = 0; i < ids.size(); ++i) {
      if (slots[i] == kNoSlot) slots[i] = slots_.at(ids[i]);
    }
  }
  if (writing) {
    Preserve(slots);
    for (const uint32_t slot : slots) MarkDirty(slot);
  }
  return slots;
}

// Gives each id a slot, or none of them.
absl::Status RowMap::AssignSlots(std::span<const int64_t> ids, Intent intent) {
  RETURN_IF_ERROR(MakeRoom(ids.size()));
  const std::vector<uint32_t> slots(free_.rbegin(), free_.rbegin() + std::ssize(ids));
  for (size_t i = 0; i < ids.size(); ++i) {
    if (i + kLookAhead < ids.size()) pages_.Prefetch(slots[i + kLookAhead], sizeof(Record));
    pages_[slots[i]] = {.id = ids[i], .touched = kNeverTouched};
    if (pages_.width() % 2 == 1) pages_[slots[i]].floats()[pages_.width()] = 0;
  }
  free_.resize(free_.size() - slots.size());
  absl::Status status = options_.on_disk ? ReadFromStore(ids, slots) : absl::OkStatus();
  for (size_t i = 0; i < ids.size(); ++i) {
    if (status.ok() && slots_.emplace(ids[i], slots[i]).second) {
      uses_[slots[i]] = {.round = round_, .taken = true};
      stored_[slots[i]] = pages_[slots[i]].IsLive(0);
      if (intent != Intent::kRead) maybe_empty_.push_back(slots[i]);
    } else {  // The id was given twice, if nothing failed.
      free_.push_back(slots[i]);
    }
  }
  full_ = full_ && !AddPage(/*beyond_cache=*/false);  // Others may have given memory back.
  // The next call will want about as many, and its caller has other work to do until then.
  const size_t wanted = full_ ? std::min(ids.size() + ids.size() / 8, uses_.size() / 16) : 0;
  if (status.ok() && wanted > free_.size()) BeginEviction(wanted - free_.size(), kInBackground);
  return status;
}

// Reads rows into free slots.
absl::Status RowMap::ReadFromStore(std::span<const int64_t> ids, std::span<const uint32_t> slots) {
  constexpr size_t kReadsAtOnce = 64;
  misses_ += ids.size();
  std::vector<absl::Status> results((ids.size() + kReadsAtOnce - 1) / kReadsAtOnce);
  space_.for_each(results.size(), [&](size_t task) {
    absl::Status& result = results[task];
    const size_t first = task * kReadsAtOnce;
    const auto found = [&](size_t index, std::span<const std::byte> record) {
      if (record.size() == pages_.record_bytes()) {
        CopyBlock(record, pages_.bytes(slots[first + index]).data());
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
  while (options_.on_disk && free_.size() < slots) {
    full_ = !AddPage(/*beyond_cache=*/false);
    if (!full_) continue;
    RETURN_IF_ERROR(Evict(slots - free_.size()));
    break;
  }
  while (free_.size() < slots) {
    if (AddPage(/*beyond_cache=*/true)) continue;
    return ShortOfMemory("it has ", FormatBytes(memory_.bytes()),
                         " of memory, and there is no more; ", kRaiseMemoryLimit, ", or ",
                         options_.on_disk ? "use fewer rows at once" : "put the table on disk");
  }
  return absl::OkStatus();
}

bool RowMap::AddPage(bool beyond_cache) {
  const uint64_t bytes = RowPages::kPageBytes + pages_.per_page() * kRowOverhead;
  if (pages_.size() + pages_.per_page() >= kNoSlot) return false;
  if (beyond_cache) {
    if (!memory_.TryGrow(bytes)) return false;
  } else if (space_.CachesAreClaimed()) {
    return false;
  } else if (options_.cache_bytes > 0) {
    if (memory_.bytes() + bytes > options_.cache_bytes) return false;
    if (!space_.TryGrowIntoSpare(memory_, bytes)) return false;
  } else {
    if (!cache_share_.TryGrow(bytes)) return false;
    if (!space_.TryGrowIntoSpare(memory_, bytes)) {
      cache_share_.ShrinkTo(cache_share_.bytes() - bytes);
      return false;
    }
  }
  pages_.AddPage(space_.device);
  for (size_t slot = pages_.size(); slot > uses_.size();) free_.push_back(--slot);
  uses_.resize(pages_.size());
  for (SlotSet* set : {&dirty_, &captured_, &stored_}) set->resize(pages_.size());
  return true;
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

// A clock with counters, which keeps the few rows that most steps use through any flood of rare
// ones. It finds fewer if the rest are held.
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
    if (i + kLookAhead < leaving_.size()) pages_.Prefetch(leaving_[i + kLookAhead], sizeof(Record));
    const uint32_t slot = leaving_[i];
    if (!dirty_[slot]) continue;
    const Record& record = pages_[slot];
    if (record.IsLive(0)) {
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
  Preserve(slots);
  for (size_t i = 0; i < slots.size(); ++i) {
    if (i + 2 * kLookAhead < slots.size()) {
      pages_.Prefetch(slots[i + 2 * kLookAhead], sizeof(Record));
      slots_.prefetch(pages_[slots[i + kLookAhead]].id);
    }
    Free(slots[i]);
  }
  return absl::OkStatus();
}

void RowMap::Touch(uint32_t slot, int64_t step) {
  Record& record = pages_[slot];
  size_ -= record.IsLive(0) ? 1 : 0;
  record.touched = step;
  size_ += record.IsLive(0) ? 1 : 0;
  if (!record.IsLive(0)) maybe_empty_.push_back(slot);
}

void RowMap::ReleaseAll() {
  ++round_;
  std::erase_if(maybe_empty_, [&](uint32_t slot) { return pages_[slot].IsLive(0); });
  Preserve(maybe_empty_);
  for (const uint32_t slot : std::exchange(maybe_empty_, {})) {
    // On disk, the slot of a deleted row has to hide the stored one until it is written back.
    if (!uses_[slot].taken || (stored_[slot] && options_.on_disk)) continue;
    if (stored_[slot]) erased_.push_back(pages_[slot].id);
    Free(slot);
  }
}

absl::Status RowMap::EmptyCache() {
  ReleaseAll();
  if (!options_.on_disk) return absl::OkStatus();
  FinishEviction().IgnoreError();  // Its rows are tried again.
  while (!slots_.empty()) RETURN_IF_ERROR(Evict(4 * size_t{pages_.per_page()}));
  pages_ = RowPages(pages_.width());
  decltype(slots_)().swap(slots_);
  uses_ = std::vector<Use>();
  dirty_ = captured_ = stored_ = SlotSet();
  free_ = std::vector<uint32_t>();
  full_ = false;
  memory_.ShrinkTo(0);
  cache_share_.ShrinkTo(0);
  return absl::OkStatus();
}

void RowMap::Free(uint32_t slot) {
  slots_.erase(pages_[slot].id);
  uses_[slot] = {};
  dirty_count_ -= dirty_.test_set(slot, false) ? 1 : 0;
  captured_[slot] = stored_[slot] = false;
  free_.push_back(slot);
}

absl::Status RowMap::Sweep(size_t count, int64_t oldest) {
  std::vector<uint32_t> expired;
  for (size_t seen = 0; seen < std::min(count, uses_.size()); ++seen) {
    sweep_hand_ = sweep_hand_ + 1 < uses_.size() ? sweep_hand_ + 1 : 0;
    if (!uses_[sweep_hand_].taken || uses_[sweep_hand_].leaving) continue;
    const Record& record = pages_[sweep_hand_];
    if (record.IsLive(0) && !record.IsLive(oldest)) expired.push_back(sweep_hand_);
  }
  Preserve(expired);
  for (const uint32_t slot : expired) {
    Touch(slot, kNeverTouched);
    MarkDirty(slot);
  }
  ReleaseAll();
  SettleCapture(/*wait=*/false);
  return options_.on_disk && !capture_ ? SweepStore(count, oldest) : absl::OkStatus();
}

absl::Status RowMap::SweepStore(size_t count, int64_t oldest) {
  std::vector<storage::RowStore::Row> expired;
  const auto inspect = [&](std::span<const std::byte> bytes) {
    const Record record = Record::HeadOf(bytes);
    if (!record.IsLive(oldest) && !slots_.contains(record.id)) expired.push_back({record.id, {}});
  };
  ASSIGN_OR_RETURN(const bool more, store_->Freeze()->Scan(sweep_position_, count, inspect));
  if (!more) sweep_position_ = 0;
  RETURN_IF_ERROR(store_->Write(expired));
  size_ -= expired.size();
  return absl::OkStatus();
}

std::shared_ptr<RowPin> RowMap::Pin(int64_t oldest) {
  RowPin::Source source{pages_, dirty_ | (options_.on_disk ? captured_ : stored_),
                        options_.on_disk ? store_->Freeze() : nullptr, oldest};
  RevokePinsIdleSince(absl::InfinitePast());  // Which forgets those that are done.
  return pins_.emplace_back(
      std::make_shared<RowPin>(space_, std::move(source), options_.shape, Holder::kClient));
}

void RowMap::RevokePinsIdleSince(absl::Time cutoff) {
  for (const std::shared_ptr<RowPin>& pin : pins_) pin->RevokeIfIdleSince(cutoff);
  std::erase_if(pins_, [](const std::shared_ptr<RowPin>& pin) { return !pin->watching(); });
}

void RowMap::Preserve(std::span<const uint32_t> slots) {
  for (const std::shared_ptr<RowPin>& pin : pins_) pin->Preserve(slots);
}

}  // namespace stepwell::server
