#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/status_macros.h"

namespace stepwell::storage {

// The rows of one table in a RowDatabase, in the order of their ids taken as unsigned. It is a
// working copy: what makes rows durable is RecordStore::RecordRows. So no write to it is logged,
// and a crash in the middle of one harms nothing.
//
// Thread-safe. Every call may block on I/O, and errors are typed as Recorder's are.
class RowStore {
 public:
  using Bytes = std::span<const std::byte>;

  // Where a row's bytes have the step at which it last changed, as an int64.
  static constexpr size_t kChangedOffset = 16;

  struct Row {
    int64_t id;
    Bytes bytes;  // None, to erase it.
  };

  // The rows as they once were. It may be used on another thread, and may outlive its store.
  class View {
   public:
    virtual ~View() = default;
    // Visits up to `most` rows from `position` on, and moves that past them. Position 0 is before
    // them all. Returns whether there are more.
    virtual absl::StatusOr<bool> Scan(uint64_t& position, size_t most,
                                      absl::FunctionRef<void(Bytes)> visit) const = 0;
  };

  virtual ~RowStore() = default;

  // Reads in one batch, and calls `found` with the index in `ids` of each row that there is.
  virtual absl::Status Read(std::span<const int64_t> ids,
                            absl::FunctionRef<void(size_t, Bytes)> found) = 0;

  // Writes all of `rows`, or none of them.
  virtual absl::Status Write(std::span<const Row> rows) = 0;

  // Erases rows in batches, so a failure may leave some of them erased.
  absl::Status Erase(std::span<const int64_t> ids) {
    std::vector<Row> rows;
    for (const int64_t id : ids) {
      rows.push_back({id, {}});
      if (rows.size() == 4096) RETURN_IF_ERROR(Write(std::exchange(rows, {})));
    }
    return Write(rows);
  }

  // Writes what `next` yields, until that is empty: about `bytes` of rows, in the store's order. It
  // is far quicker than Write for many. After a failure, any of them may have been written.
  using NextRows = absl::FunctionRef<absl::StatusOr<std::span<const Row>>()>;
  virtual absl::Status WriteSorted(uint64_t /*bytes*/, NextRows next) {
    while (true) {
      ASSIGN_OR_RETURN(const std::span<const Row> rows, next());
      if (rows.empty()) return absl::OkStatus();
      RETURN_IF_ERROR(Write(rows));
    }
  }

  // Returns a view of the rows as they are now, and does no I/O. If a row last changed at step
  // `unwanted_until` or before, the view may leave it out or show an older version.
  virtual std::unique_ptr<View> Freeze(int64_t unwanted_until) = 0;
  std::unique_ptr<View> Freeze() { return Freeze(-1); }
};

}  // namespace stepwell::storage
