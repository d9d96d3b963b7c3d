#pragma once

#include <cstddef>
#include <cstdint>
#include <future>
#include <memory>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/notification.h"
#include "server/tables/row_pages.h"
#include "server/tables/row_pin.h"
#include "server/tables/row_space.h"
#include "storage/record_store.h"

namespace stepwell::server {

// What a RowMap had that its store did not, at one step. The map writes nothing to the store until
// this is `done`, and takes the changes back unless they were `saved`.
struct RowChanges {
  uint32_t store = 0;
  uint64_t rows = 0;            // How many the store has once it is up to date.
  uint64_t bytes = 0;           // About the disk that they take.
  std::vector<int64_t> erased;  // Those of `pin` come after, and may bring these back.
  std::shared_ptr<RowPin> pin;
  absl::Notification done;
  bool saved = false;
};

// Records of one width, by id: a write-back cache in front of a row store. In memory, the cache
// has every row, and only captures write to the store.
//
// Rows are used in two halves, as tensors are. Acquire does all that can fail or block, and changes
// no row; after it, the records are plain memory. Not thread-safe, though it writes rows back on a
// thread of its own.
class RowMap {
 public:
  struct Options {
    uint32_t store = 0;     // Its number in the database.
    RowBatch::Shape shape;  // Of the batches that its pins give.
    bool on_disk = false;
    uint64_t cache_bytes = 0;  // As in v1::Table.
  };

  enum class Intent : uint8_t { kRead, kWrite };
  static constexpr uint32_t kNoSlot = UINT32_MAX;

  RowMap(RowSpace& space, const Options& options);
  RowMap(const RowMap&) = delete;
  RowMap& operator=(const RowMap&) = delete;
  ~RowMap();

  // Takes its store from a database that has none of its rows. On disk, this comes before any use.
  void Attach(storage::RowDatabase& database);
  // Right after that, if the database is a record's after all. In memory it reads the live rows.
  absl::Status Load(const stored::Manifest& manifest, int64_t oldest);
  // Hands over what has changed. The capture before must be done. Releases all slots.
  std::shared_ptr<RowChanges> Capture();
  // About the disk that the next capture takes, and that all the rows would.
  uint64_t unsaved_bytes() const;
  uint64_t disk_bytes() const;

  // Brings rows into memory and holds them there. Returns the slot of each id, good until
  // ReleaseAll. An id that has no row gets a record that was never touched or, just for reading,
  // maybe kNoSlot.
  absl::StatusOr<std::vector<uint32_t>> Acquire(std::span<const int64_t> ids, Intent intent);
  // Also frees the slots that are left without a row, by a change or for want of one.
  void ReleaseAll();

  // How many rows can be held together without straining the cache.
  size_t room() const { return options_.on_disk ? uses_.size() / 4 : SIZE_MAX; }

  // For slots that are held. Different ones may be used on different threads.
  const RowPages& pages() const { return pages_; }
  Record& operator[](uint32_t slot) const { return pages_[slot]; }

  // The only way to change a record's step. kNeverTouched deletes the row.
  void Touch(uint32_t slot, int64_t step);

  // Looks at the next `count` rows, in an endless tour, and deletes those that are not live. Not
  // while any is held.
  absl::Status Sweep(size_t count, int64_t oldest);

  // On disk: writes the whole cache back, and gives up its memory. Lets go of what is held.
  absl::Status EmptyCache();

  // The live rows as they are now, for a client. Not while any is held for writing.
  std::shared_ptr<RowPin> Pin(int64_t oldest);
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
  absl::Status AssignSlots(std::span<const int64_t> ids, Intent intent);
  absl::Status MakeRoom(size_t slots);
  bool AddPage(bool beyond_cache);
  absl::Status ReadFromStore(std::span<const int64_t> ids, std::span<const uint32_t> slots);
  void ChooseVictims(size_t count);
  void BeginEviction(size_t count, std::launch how);
  absl::Status FinishEviction();
  absl::Status SweepStore(size_t count, int64_t oldest);
  void Preserve(std::span<const uint32_t> slots);
  void Free(uint32_t slot);
  void MarkDirty(uint32_t slot) { dirty_count_ += dirty_.test_set(slot) ? 0 : 1; }
  // Takes in the outcome of the capture, if it has one or if told to wait for it.
  void SettleCapture(bool wait);
  absl::Status Evict(size_t count);

  RowSpace& space_;
  const Options options_;
  MemoryBudget::Reservation memory_;
  MemoryBudget::Reservation cache_share_;
  std::unique_ptr<storage::RowStore> store_;

  RowPages pages_;
  absl::flat_hash_map<int64_t, uint32_t> slots_;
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
  uint64_t hits_ = 0;
  uint64_t misses_ = 0;

  std::vector<uint32_t> leaving_;
  std::future<absl::Status> write_back_;  // Of those. Last, since it reads the pages and the store.
};

}  // namespace stepwell::server
