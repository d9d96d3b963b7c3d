#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/synchronization/notification.h"
#include "server/tables/row_pin.h"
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

// A model's rows at one step, on their way into a record. It may be saved or dropped on any thread,
// and may outlive its TableSet. Until then, a step that must evict a changed row waits.
class RowCapture {
 public:
  // `replaced` is a database to close, which is I/O, and may be null.
  RowCapture(storage::RecordStore& records, std::shared_ptr<storage::RowDatabase> database,
             std::shared_ptr<storage::RowDatabase> replaced,
             std::vector<std::shared_ptr<RowChanges>> changes);
  RowCapture(const RowCapture&) = delete;
  RowCapture& operator=(const RowCapture&) = delete;
  ~RowCapture() { Finish(/*saved=*/false); }

  // About the disk that Save needs.
  uint64_t bytes() const { return bytes_; }

  // Makes the rows part of the record that is next written under `key`, and fills in the manifest's
  // row_counts. Call it once. After a failure, or without it, the next capture has these changes.
  absl::Status Save(const std::string& key, stored::Manifest& manifest);

 private:
  void Finish(bool saved);

  storage::RecordStore& records_;
  std::shared_ptr<storage::RowDatabase> database_;
  std::shared_ptr<storage::RowDatabase> replaced_;
  std::vector<std::shared_ptr<RowChanges>> changes_;
  uint64_t bytes_ = 0;
};

}  // namespace stepwell::server
