#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "server/tables/lifetime.h"
#include "server/tables/table_rows.h"

namespace stepwell::server {

// A part of a lookup, whose answer makes about one chunk. It borrows its spans.
struct RowRequest {
  size_t rows() const { return ends.empty() ? ids.size() : ends.size(); }

  uint32_t table = 0;
  std::span<const int64_t> ids;
  // If there are any, the answer has the sum of each bag. The first begins at `start` in `ids`.
  std::span<const uint32_t> ends;
  uint32_t start = 0;
};

// Copies of the records that a change is about to overwrite, for the lookups that come meanwhile.
class OldRows {
 public:
  // Null if there is no memory to spare. The slots are held, and may include kNoSlot.
  static std::unique_ptr<OldRows> Copy(const TableRows& table,
                                       std::span<const std::span<const uint32_t>> slots);

  // Null if the change leaves that id alone.
  const Record* Find(int64_t id) const;

 private:
  OldRows(MemoryBudget& budget, size_t record_bytes) : memory_(budget), pages_(record_bytes) {}

  MemoryBudget::Reservation memory_;
  RowPages pages_;
  absl::flat_hash_map<int64_t, uint32_t> slots_;
};

// How a lookup sees a table.
struct RowView {
  // With a step in `since`, rows that have not changed after it are left out.
  RowSelection selection;
  const OldRows* old = nullptr;  // In place of the table's own records.
  bool counted = true;           // As for RowMap::Locate.
};

// The answer to `request`, in FORM_VALUES or FORM_RECORDS. For a reader of the table's maps. May
// block on disk.
absl::StatusOr<RowBatch> Gather(const TableRows& table, const RowRequest& request,
                                v1::Rows::Form form, const RowView& view);

}  // namespace stepwell::server
