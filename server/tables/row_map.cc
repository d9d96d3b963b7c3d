#include "server/tables/row_map.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/copy.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/tables/short_of_memory.h"

namespace stepwell::server {
namespace {

// A row's cost besides its record: its Use, and its place in an index that is doubling.
constexpr uint64_t kRowOverhead = 64;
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
      pages_(options.width) {}

RowMap::~RowMap() { RevokePinsIdleSince(absl::InfiniteFuture()); }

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

absl::StatusOr<std::vector<uint32_t>> RowMap::Hold(std::span<const int64_t> ids, Intent intent) {
  const bool writing = intent != Intent::kRead;
  std::vector<uint32_t> slots = Find(ids);
  if (!writing && !options_.on_disk) return slots;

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
    RETURN_IF_ERROR(Admit(missing, intent));
    for (size_t i = 0; i < ids.size(); ++i) {
      if (slots[i] == kNoSlot) slots[i] = slots_.at(ids[i]);
    }
  }
  if (writing) {
    Preserve(slots);
    for (const uint32_t slot : slots) dirty_[slot] = true;
  }
  return slots;
}

// Gives each id a slot, or none of them.
absl::Status RowMap::Admit(std::span<const int64_t> ids, Intent intent) {
  if (options_.on_disk && !store_.rows) {
    ASSIGN_OR_RETURN(store_, space_.NewStore());
  }
  RETURN_IF_ERROR(MakeRoom(ids.size()));
  const std::vector<uint32_t> slots(free_.rbegin(), free_.rbegin() + std::ssize(ids));
  for (size_t i = 0; i < ids.size(); ++i) {
    if (i + kLookAhead < ids.size()) pages_.Prefetch(slots[i + kLookAhead], sizeof(Record));
    pages_[slots[i]] = {.id = ids[i], .touched = kNeverTouched};
  }
  free_.resize(free_.size() - slots.size());
  const bool read_store = options_.on_disk && intent != Intent::kLoad;
  absl::Status status = read_store ? Fetch(ids, slots) : absl::OkStatus();
  for (size_t i = 0; i < ids.size(); ++i) {
    if (status.ok() && slots_.emplace(ids[i], slots[i]).second) {
      uses_[slots[i]] = {.round = round_, .taken = true, .stored = pages_[slots[i]].IsLive(0)};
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
absl::Status RowMap::Fetch(std::span<const int64_t> ids, std::span<const uint32_t> slots) {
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
        store_.rows->Read(ids.subspan(first, std::min(kReadsAtOnce, ids.size() - first)), found));
  });
  for (const absl::Status& result : results) RETURN_IF_ERROR(result);
  return absl::OkStatus();
}

absl::Status RowMap::MakeRoom(size_t slots) {
  while (options_.on_disk && free_.size() < slots) {
    full_ = !AddPage(/*beyond_cache=*/false);
    if (!full_) continue;
    BeginEviction(slots - free_.size(), std::launch::deferred);
    RETURN_IF_ERROR(FinishEviction());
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
  dirty_.resize(pages_.size());
  return true;
}

// A clock with counters, which keeps the few rows that most steps use through any flood of rare
// ones. It finds fewer if the rest are held.
void RowMap::ChooseVictims(size_t count) {
  for (size_t passed = 0; leaving_.size() < count && passed < uses_.size(); ++passed) {
    eviction_hand_ = eviction_hand_ + 1 < uses_.size() ? eviction_hand_ + 1 : 0;
    Use& use = uses_[eviction_hand_];
    if (!use.taken || use.leaving || use.round == round_) continue;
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
    } else if (uses_[slot].stored) {
      changed.push_back({record.id, {}});
    }
  }
  if (changed.empty()) return;
  write_back_ = std::async(how, [&store = *store_.rows, rows = std::move(changed)]() mutable {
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
  for (const uint32_t slot : slots) uses_[slot].stored |= dirty_[slot];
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

void RowMap::LetGo() {
  ++round_;
  std::erase_if(maybe_empty_, [&](uint32_t slot) { return pages_[slot].IsLive(0); });
  Preserve(maybe_empty_);
  for (const uint32_t slot : std::exchange(maybe_empty_, {})) {
    if (uses_[slot].taken && !uses_[slot].stored) Free(slot);
  }
}

absl::Status RowMap::EmptyCache() {
  LetGo();
  if (!options_.on_disk) return absl::OkStatus();
  FinishEviction().IgnoreError();  // Its rows are tried again.
  while (!slots_.empty()) {
    BeginEviction(4 * size_t{pages_.per_page()}, std::launch::deferred);
    RETURN_IF_ERROR(FinishEviction());
  }
  pages_ = RowPages(options_.width);
  decltype(slots_)().swap(slots_);
  uses_ = std::vector<Use>();
  dirty_.clear();
  free_ = std::vector<uint32_t>();
  full_ = false;
  memory_.ShrinkTo(0);
  cache_share_.ShrinkTo(0);
  return absl::OkStatus();
}

void RowMap::Free(uint32_t slot) {
  slots_.erase(pages_[slot].id);
  uses_[slot] = {};
  dirty_[slot] = false;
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
    dirty_[slot] = true;
  }
  LetGo();
  return store_.rows ? SweepStore(count, oldest) : absl::OkStatus();
}

absl::Status RowMap::SweepStore(size_t count, int64_t oldest) {
  std::vector<storage::RowStore::Row> expired;
  const auto inspect = [&](std::span<const std::byte> bytes) {
    Record record{};
    std::memcpy(&record, bytes.data(), sizeof(record));
    if (!record.IsLive(oldest) && !slots_.contains(record.id)) expired.push_back({record.id, {}});
  };
  ASSIGN_OR_RETURN(const bool more, store_.rows->Freeze()->Scan(sweep_position_, count, inspect));
  if (!more) sweep_position_ = 0;
  RETURN_IF_ERROR(store_.rows->Write(expired));
  size_ -= expired.size();
  return absl::OkStatus();
}

std::shared_ptr<RowPin> RowMap::Pin(const RowBatch::Shape& shape, int64_t oldest, Holder holder) {
  RowPin::Source source{pages_, dirty_, store_.rows ? store_.rows->Freeze() : nullptr, oldest};
  RevokePinsIdleSince(absl::InfinitePast());  // Which forgets those that are done.
  return pins_.emplace_back(std::make_shared<RowPin>(space_, std::move(source), shape, holder));
}

void RowMap::RevokePinsIdleSince(absl::Time cutoff) {
  for (const std::shared_ptr<RowPin>& pin : pins_) pin->RevokeIfIdleSince(cutoff);
  std::erase_if(pins_, [](const std::shared_ptr<RowPin>& pin) { return !pin->watching(); });
}

void RowMap::Preserve(std::span<const uint32_t> slots) {
  for (const std::shared_ptr<RowPin>& pin : pins_) pin->Preserve(slots);
}

}  // namespace stepwell::server
