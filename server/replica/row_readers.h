#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "server/replica/log_writer.h"
#include "server/tables/table_set.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell::server {

// Shows each lookup one state of a replica's tables: the latest that is durable. While a change is
// being applied or synced, that is the one before it, so a lookup waits for neither. Thread-safe.
class RowReaders {
 public:
  struct State {
    v1::Version version;
    uint64_t ticket = 0;
    Receipt receipt;
    bool committed = true;  // It is not in the middle of a write that a snapshot is to commit.
  };

  struct Options {
    v1::Rows::Form form = v1::Rows::FORM_VALUES;
    std::optional<uint64_t> since;  // The step at which the client has these rows.
    uint64_t ticket = 0;            // Waits briefly for the state to reach this ticket.
    bool counted = true;            // As for RowMap::Locate.
  };

  struct Found {
    std::vector<RowBatch> batches;  // One for each request.
    v1::Version version;
    uint64_t ticket = 0;
  };

  // `tables` must outlive it.
  explicit RowReaders(const TableSet& tables) : tables_(tables) {}

  // For the replica's writer.

  // Call BeginChange before a change is applied, and Show after it. Show may also be called alone,
  // to set the state without a change.
  void BeginChange();
  void Show(State state);
  // Before the tables are settled: lookups are no longer shown the state before.
  void Settle();
  // Lookups are Unavailable from now on.
  void Close();

  // For readers.

  // Whether any of those tables is on disk.
  bool HasCacheFor(std::span<const RowRequest> requests) const;
  // May block on the disk, and on a change that has not kept the rows that it overwrites.
  absl::StatusOr<Found> LookUp(std::span<const RowRequest> requests, const Options& options) const;

 private:
  const TableSet& tables_;
  std::optional<State> current_ ABSL_GUARDED_BY(tables_.readers());
  std::optional<State> before_ ABSL_GUARDED_BY(tables_.readers());
  bool applying_ ABSL_GUARDED_BY(tables_.readers()) = false;
};

}  // namespace stepwell::server
