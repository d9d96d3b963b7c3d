#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace stepwell::storage {

// Room on disk for the rows that do not fit in memory. It is a working copy, which goes with this
// object or the process: what makes rows durable is the journal and the snapshot. So no write to it
// is synced or logged, and a crash in the middle of one harms nothing.
//
// Thread-safe. Every call may block on I/O, and errors are typed as Recorder's are.
class RowStore {
 public:
  using Bytes = std::span<const std::byte>;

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

  // All of them, or none.
  virtual absl::Status Write(std::span<const Row> rows) = 0;

  // Does no I/O.
  virtual std::unique_ptr<View> Freeze() = 0;
};

}  // namespace stepwell::storage
