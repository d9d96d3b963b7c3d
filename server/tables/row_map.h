#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <future>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/notification.h"
#include "server/tables/row_pages.h"
#include "server/tables/row_pin.h"
#include "server/tables/row_space.h"
#include "storage/record_store.h"
#include "tensor/huge_page_allocator.h"

namespace stepwell::server {

// The changes that a RowMap had not yet written to its store, at one step. The map starts no write
// to the store until `done` is notified. Unless they were `saved`, it then treats them as unwritten
// again.
struct RowChanges {
  uint32_t store = 0;
  uint64_t rows = 0;            // How many the store has once it is up to date.
  uint64_t bytes = 0;           // About the disk that they take.
  uint64_t all_bytes = 0;       // About the disk that all the rows take.
  std::vector<int64_t> erased;  // Erase these before writing the rows of `pin`.
  std::shared_ptr<RowPin> pin;
  absl::Notification done;
  bool saved = false;
};

// Records of one size, by id: a write-back cache in front of a row store. In memory, the cache
// has every row, and only captures write to the store.
//
// Rows are used in two phases. Acquire does all that can fail or block, and changes no row. After
// it, the records are plain memory. One thread at a time makes those calls, and any number may call
// Locate beside it.
class RowMap {
 public:
  enum class Intent : uint8_t {
    kRead,
    kWrite,
    kWriteIfPresent,  // An id that has no record costs nothing.
  };
  static constexpr uint32_t kNoSlot = UINT32_MAX;

  // Some records, for a reader.
  struct Located {
    std::vector<const Record*> records;  // Null for an id that has none.
    std::vector<int64_t> copies;         // Of those that are only in the store.
  };

  // `store` is its number in the database, and `row_bytes` what follows each record's head. It
  // locks `readers` while it moves records, and never across I/O. It starts empty, and in memory.
  RowMap(RowSpace& space, absl::Mutex& readers, uint32_t store, size_t row_bytes);
  RowMap(const RowMap&) = delete;
  RowMap& operator=(const RowMap&) = delete;
  ~RowMap();

  uint32_t store() const { return store_number_; }
  bool on_disk() const { return on_disk_; }

  // Takes its store from `database`, and assumes that the store has none of its rows. A map on disk
  // must be attached before any use.
  void Attach(storage::RowDatabase& database);
  // Call it right after Attach if the database came from a record, whose store has that many
  // `rows`. A map in memory reads them all.
  absl::Status Load(uint64_t rows);
  // These move the rows, and change none. `cache_bytes` is as in v1::Table. No slot may be held.
  absl::Status MoveToDisk(uint64_t cache_bytes);
  absl::Status MoveToMemory();
  // The memory that this many rows would take in the cache.
  uint64_t MemoryFor(uint64_t rows) const;

  // Hands over what has changed. The capture before must be done. Releases all slots.
  std::shared_ptr<RowChanges> Capture();
  // About the disk that the next capture takes, and that all the rows would.
  uint64_t unsaved_bytes() const;
  uint64_t disk_bytes() const;

  // Brings rows into memory and holds them there. Returns the slot of each id, good until
  // ReleaseAll. An id that has no row gets a record that does not exist or, unless it is to be
  // written, maybe kNoSlot.
  absl::StatusOr<std::vector<uint32_t>> Acquire(std::span<const int64_t> ids, Intent intent);
  // Also frees the slots that are left without a row, and in memory the pages that it can spare.
  void ReleaseAll();

  // How many rows can be held together without straining the cache.
  size_t room() const { return uses_.size() / 4; }

  // For slots that are held. Different ones may be used on different threads. Readers must be kept
  // from a record that is changing.
  const RowPages& pages() const { return pages_; }
  Record& operator[](uint32_t slot) const { return pages_[slot]; }
  // The only way to make a record exist, or cease to.
  void SetHead(uint32_t slot, int64_t touched, int64_t changed);
  void Erase(uint32_t slot) { SetHead(slot, kNeverTouched, kNeverTouched); }

  // For a reader, who holds `readers` shared for as long as it uses the result. It reads what the
  // cache lacks from the store, and does not keep it. The hits and misses are `counted`, or not.
  absl::StatusOr<Located> Locate(std::span<const int64_t> ids, bool counted) const;

  // Looks at the next `count` rows of an endless tour of the map, deletes those that are `dead`,
  // and passes their heads to `farewell`. No slot may be held. Returns whether a tour has ended.
  using IsDead = absl::FunctionRef<bool(const Record&)>;
  using Farewell = absl::FunctionRef<void(std::span<const Record>)>;
  absl::StatusOr<bool> Sweep(size_t count, IsDead dead, Farewell farewell);
  // Passes the head of every row to `visit`. No slot may be held.
  absl::Status ForEachHead(absl::FunctionRef<void(const Record&)> visit) const;

  // On disk: writes the whole cache back, and gives up its memory. Lets go of what is held.
  absl::Status EmptyCache();

  // Pins the rows as they are now, for a client. No slot may be held for writing.
  std::shared_ptr<RowPin> Pin(RowPin::Wanted wanted);
  void RevokePinsIdleSince(absl::Time cutoff);

  uint64_t size() const { return size_; }
  uint64_t bytes() const { return size_ * pages_.record_bytes(); }
  uint64_t memory_bytes() const { return memory_.bytes(); }
  uint64_t hits() const { return hits_; }
  uint64_t misses() const { return misses_; }

 private:
  // What the cache knows of a slot.
  struct Use {
    uint32_t round = 0;  // It is held if this is `round_`.
    uint8_t heat = 0;    // How many more times eviction passes it over.
    bool taken = false;
    bool leaving = false;  // It is in `leaving_`, and must not change.
  };

  std::vector<uint32_t> Find(std::span<const int64_t> ids) const;
  // Removes from `ids`, which are sorted, those that the store does not have.
  absl::Status KeepStored(std::vector<int64_t>& ids) const;
  absl::Status AssignSlots(std::span<const int64_t> ids, Intent intent);
  absl::Status MakeRoom(size_t slots);
  absl::Status MakeRoomInMemory(size_t slots);
  bool AddPage(bool beyond_cache);
  void Resize(size_t slots);
  void ShrinkTo(size_t end);
  absl::Status ReadFromStore(std::span<const int64_t> ids,
                             absl::FunctionRef<std::byte*(size_t index)> place) const;
  absl::Status ReadAll();
  void ChooseVictims(size_t count);
  void BeginEviction(size_t count, std::launch how);
  absl::Status FinishEviction();
  absl::StatusOr<bool> SweepStore(size_t count, IsDead dead, Farewell farewell);
  void Preserve(std::span<const uint32_t> slots);
  void Free(std::span<const uint32_t> slots);
  void MarkDirty(uint32_t slot) { dirty_count_ += dirty_.test_set(slot) ? 0 : 1; }
  // Takes in the outcome of the capture, if it has one or if told to wait for it.
  void SettleCapture(bool wait);
  absl::Status Evict(size_t count);

  RowSpace& space_;
  absl::Mutex& readers_;
  const uint32_t store_number_;
  uint64_t cache_bytes_ = 0;
  MemoryBudget::Reservation memory_;
  MemoryBudget::Reservation cache_share_;

  // These change only under `readers_`. Whoever changes them may read them without.
  bool on_disk_ = false;
  std::unique_ptr<storage::RowStore> store_;
  RowPages pages_;
  absl::flat_hash_map<int64_t, uint32_t, absl::Hash<int64_t>, std::equal_to<>,
                      HugePageAllocator<std::pair<const int64_t, uint32_t>>>
      slots_;

  std::vector<Use> uses_;
  SlotSet dirty_;     // Changed since it was last read, written back or captured.
  SlotSet captured_;  // In `capture_`, so the store may not have this version yet.
  SlotSet stored_;    // The store may have some version of the row.
  uint64_t dirty_count_ = 0;
  std::vector<int64_t> erased_;  // In memory: rows that the store may have, whose slots are freed.
  std::shared_ptr<RowChanges> capture_;  // Until it is settled.
  std::vector<uint32_t> free_;
  std::vector<uint32_t> maybe_empty_;  // For ReleaseAll.
  std::vector<std::shared_ptr<RowPin>> pins_;

  bool full_ = false;  // The cache could not grow when it last tried.
  uint32_t round_ = 1;
  size_t eviction_hand_ = 0;
  size_t sweep_hand_ = 0;
  uint64_t sweep_position_ = 0;
  uint64_t size_ = 0;
  mutable std::atomic<uint64_t> hits_ = 0;
  mutable std::atomic<uint64_t> misses_ = 0;

  std::vector<uint32_t> leaving_;
  std::future<absl::Status> write_back_;  // Of `leaving_`. Last, since it uses other members.
};

}  // namespace stepwell::server
