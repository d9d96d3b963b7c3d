#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "server/tables/lifetime.h"
#include "server/tables/row_layout.h"
#include "server/tables/row_space.h"
#include "storage/row_store.h"

namespace stepwell::server {

// The rows of a RowMap as they were at one step, for one reader, who gets each of them once.
//
// A step touches rows on nearly every page, so copying pages would copy the table. Instead the pin
// knows which slots it still owes its reader. The map has it set those aside before it changes
// them, and the reader takes what was set aside first, so little piles up.
//
// One thread may call Preserve while another reads.
class RowPin {
 public:
  struct Source {
    RowPages pages;
    SlotSet owed;                                     // The slots that differ from `stored`.
    std::unique_ptr<storage::RowStore::View> stored;  // May be null.
  };

  // What a client is given: batches of `shape`, and of the ids that have left.
  struct Wanted {
    RowBatch::Shape shape;
    RowLayout layout;
    RowSelection selection;
  };

  // Without `wanted`, the reader is the server, which calls WriteTo.
  RowPin(RowSpace& space, Source source, std::optional<Wanted> wanted = std::nullopt);

  // For the map.

  // Call it before these slots change. If their copies do not fit in memory, it ends a client's
  // lease, or blocks until the server's reader has taken the earlier copies.
  void Preserve(std::span<const uint32_t> slots);
  void RevokeIfIdleSince(absl::Time cutoff);
  // Whether it has any more use for Preserve.
  bool watching() const;

  // For the reader. Each adds what it finds to `out`, and returns whether to call it again. All of
  // memory comes before any of the store.
  absl::StatusOr<bool> ReadMemory(std::vector<RowBatch>& out);
  absl::StatusOr<bool> ReadStore(std::vector<RowBatch>& out);
  // Renews the lease of a reader that is busy with other pins.
  void Renew();
  void Release();

  // In place of ReadMemory: writes the records themselves, of about `bytes`, and erases the rows
  // that were deleted.
  absl::Status WriteTo(storage::RowStore& store, uint64_t bytes);

 private:
  struct Owed {
    uint64_t id;
    uint32_t slot;
  };

  struct SetAside {
    std::vector<std::byte> records;
    MemoryBudget::Reservation memory;
  };

  bool Drained() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) { return set_aside_.empty(); }
  void ReleaseLocked() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status CheckHeld() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Emit(std::span<const std::byte> record, bool from_store);
  void Deliver(std::vector<RowBatch>& out, bool more);
  std::vector<Owed> SortOwed() const;
  // Replaces `records` with a batch from the front of `rest`, less those that have been set aside.
  // It is empty only at the end.
  void TakeOwed(std::span<const Owed>& rest, std::vector<std::byte>& records);
  // Replaces them with a batch that was set aside, if a step is waiting for its memory.
  bool TakeSetAsideIfAwaited(std::vector<std::byte>& records);
  // Adds to `rows` what the store is to be given for each of `records`.
  void ListRows(std::span<const std::byte> records,
                std::vector<storage::RowStore::Row>& rows) const;

  RowSpace& space_;
  const std::optional<Wanted> wanted_;
  const size_t record_bytes_;
  const size_t batch_rows_;

  mutable absl::Mutex mu_;
  RowPages pages_ ABSL_GUARDED_BY(mu_);
  SlotSet owed_ ABSL_GUARDED_BY(mu_);
  size_t next_slot_ ABSL_GUARDED_BY(mu_) = 0;
  std::deque<SetAside> set_aside_ ABSL_GUARDED_BY(mu_);
  std::shared_ptr<const storage::RowStore::View> stored_ ABSL_GUARDED_BY(mu_);
  absl::Time last_read_ ABSL_GUARDED_BY(mu_) = absl::Now();
  bool awaited_ ABSL_GUARDED_BY(mu_) = false;  // Preserve is waiting for the reader.
  bool released_ ABSL_GUARDED_BY(mu_) = false;

  // The reader's own.
  const bool has_store_;
  RowBatchWriter writer_;
  RowBatchWriter left_;
  absl::flat_hash_set<int64_t> shadowed_;  // The ids that memory had, whatever the store says.
  uint64_t position_ = 0;
};

}  // namespace stepwell::server
