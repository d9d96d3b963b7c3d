#include "server/tables/row_map.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"

namespace stepwell::server {
namespace {

// A row's cost besides its record: its Use, and its place in an index that is doubling.
constexpr uint64_t kRowOverhead = 64;
constexpr uint8_t kMostHeat = 7;
constexpr size_t kLookAhead = 16;

}  // namespace

RowMap::RowMap(RowSpace& space, const Options& options)
    : space_(space),
      options_(options),
      memory_(space.budget),
      cache_share_(space.cache_share),
      pages_(options.width) {}

RowMap::~RowMap() { RevokePinsIdleSince(absl::InfiniteFuture()); }

absl::StatusOr<std::vector<uint32_t>> RowMap::Hold(std::span<const int64_t> ids, Intent intent) {
  const bool writing = intent != Intent::kRead;
  std::vector<uint32_t> slots(ids.size(), kNoSlot);
  std::vector<int64_t> missing;
  for (size_t i = 0; i < ids.size(); ++i) {
    if (i + kLookAhead < ids.size()) slots_.prefetch(ids[i + kLookAhead]);
    const auto found = slots_.find(ids[i]);
    if (found != slots_.end()) {
      slots[i] = found->second;
    } else if (writing || options_.on_disk) {
      missing.push_back(ids[i]);
    }
  }
  if (options_.on_disk) {
    for (const uint32_t slot : slots) {
      if (slot == kNoSlot) continue;
      Use& use = uses_[slot];
      // A row is looked up and then stepped, and that is one use.
      if (!writing && use.heat < kMostHeat) ++use.heat;
      use.round = round_;
      ++hits_;
    }
  }

  if (!missing.empty()) {
    if (options_.on_disk) {  // So that the store reads neighbours together.
      std::ranges::sort(missing);
      missing.erase(std::unique(missing.begin(), missing.end()), missing.end());
    }
    RETURN_IF_ERROR(Admit(missing, options_.on_disk && intent != Intent::kLoad));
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
absl::Status RowMap::Admit(std::span<const int64_t> ids, bool read_store) {
  if (options_.on_disk && !store_.rows) {
    ASSIGN_OR_RETURN(store_, space_.NewStore());
  }
  RETURN_IF_ERROR(MakeRoom(ids.size()));
  const auto slot_for = [&](size_t index) { return free_[free_.size() - 1 - index]; };
  for (size_t i = 0; i < ids.size(); ++i) {
    if (i + kLookAhead < ids.size()) pages_.Prefetch(slot_for(i + kLookAhead), sizeof(Record));
    pages_[slot_for(i)] = {.id = ids[i], .touched = kNeverTouched};
  }
  if (read_store) {
    misses_ += ids.size();
    bool sound = true;
    RETURN_IF_ERROR(store_.rows->Read(ids, [&](size_t index, std::span<const std::byte> record) {
      sound &= record.size() == pages_.record_bytes();
      if (sound) std::ranges::copy(record, pages_.bytes(slot_for(index)).begin());
    }));
    if (!sound) return StateLost("a stored row has the wrong size");
  }

  std::vector<uint32_t> spare;  // For ids that are given twice.
  for (const int64_t id : ids) {
    const uint32_t slot = free_.back();
    free_.pop_back();
    if (slots_.emplace(id, slot).second) {
      uses_[slot] = {.round = round_, .taken = true, .stored = pages_[slot].IsLive(0)};
    } else {
      spare.push_back(slot);
    }
  }
  free_.insert(free_.end(), spare.begin(), spare.end());
  return absl::OkStatus();
}

absl::Status RowMap::MakeRoom(size_t slots) {
  while (free_.size() < slots && AddPage(/*beyond_cache=*/!options_.on_disk)) {
  }
  if (options_.on_disk && free_.size() < slots) RETURN_IF_ERROR(Evict(slots - free_.size()));
  while (free_.size() < slots) {
    if (AddPage(/*beyond_cache=*/true)) continue;
    return ResourceExhausted("it has ", FormatBytes(memory_.bytes()),
                             " of memory, and there is no ", "more; raise --memory-limit, or ",
                             options_.on_disk ? "use fewer rows at once" : "put the table on disk");
  }
  return absl::OkStatus();
}

bool RowMap::AddPage(bool beyond_cache) {
  const uint64_t bytes = RowPages::kPageBytes + pages_.per_page() * kRowOverhead;
  if (pages_.size() + pages_.per_page() >= kNoSlot) return false;
  if (beyond_cache) {
    if (!memory_.TryGrow(bytes)) return false;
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
// ones. It frees fewer slots if the rest are held.
absl::Status RowMap::Evict(size_t slots) {
  std::vector<uint32_t> victims;
  for (size_t passed = 0; victims.size() < slots && passed < uses_.size(); ++passed) {
    eviction_hand_ = eviction_hand_ + 1 < uses_.size() ? eviction_hand_ + 1 : 0;
    Use& use = uses_[eviction_hand_];
    if (!use.taken || use.round == round_) continue;
    passed = 0;
    if (use.heat > 0) {
      --use.heat;
    } else {
      use.round = round_;  // So that it is chosen once.
      victims.push_back(eviction_hand_);
    }
  }

  std::vector<storage::RowStore::Row> changed;
  for (const uint32_t slot : victims) {
    if (!dirty_[slot]) continue;
    const Record& record = pages_[slot];
    if (record.IsLive(0)) {
      changed.push_back({record.id, pages_.bytes(slot)});
    } else if (uses_[slot].stored) {
      changed.push_back({record.id, {}});
    }
  }
  std::ranges::sort(changed, {}, &storage::RowStore::Row::id);
  RETURN_IF_ERROR(store_.rows->Write(changed));
  Preserve(victims);
  for (const uint32_t slot : victims) Free(slot);
  return absl::OkStatus();
}

void RowMap::Touch(uint32_t slot, int64_t step) {
  Record& record = pages_[slot];
  size_ -= record.IsLive(0) ? 1 : 0;
  record.touched = step;
  size_ += record.IsLive(0) ? 1 : 0;
}

void RowMap::Tidy(std::span<const uint32_t> slots) {
  for (const uint32_t slot : slots) {
    if (uses_[slot].taken && !uses_[slot].stored && !pages_[slot].IsLive(0)) Free(slot);
  }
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
    if (!uses_[sweep_hand_].taken) continue;
    const Record& record = pages_[sweep_hand_];
    if (record.IsLive(0) && !record.IsLive(oldest)) expired.push_back(sweep_hand_);
  }
  Preserve(expired);
  for (const uint32_t slot : expired) {
    Touch(slot, kNeverTouched);
    dirty_[slot] = true;
  }
  Tidy(expired);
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
