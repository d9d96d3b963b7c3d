#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "server/tables/row_map.h"

namespace stepwell::server {

// A model's rows at one step, on their way into a record. It may be saved or dropped on any thread,
// and may outlive its TableSet. Until then, a step that must evict a changed row waits.
class RowCapture {
 public:
  struct Contents {
    std::shared_ptr<storage::RowDatabase> database;
    std::shared_ptr<storage::RowDatabase> replaced;  // One to close, which is I/O. May be null.
    std::vector<std::shared_ptr<RowChanges>> changes;
    std::map<uint32_t, stored::TableState> tables;
    std::vector<uint32_t> discarded;  // The stores of tables that have been dropped.
    bool compact = false;
  };

  RowCapture(storage::RecordStore& records, Contents contents);
  RowCapture(const RowCapture&) = delete;
  RowCapture& operator=(const RowCapture&) = delete;
  ~RowCapture() { Finish(/*saved=*/false); }

  // About the disk that Save needs.
  uint64_t bytes() const { return bytes_; }

  // Makes the rows part of the record that is next written under `key`, and fills in what the
  // manifest says of them. Call it once. After a failure, or without it, the next capture has these
  // changes.
  absl::Status Save(const std::string& key, stored::Manifest& manifest);

 private:
  absl::Status Write(const std::string& key);
  void Finish(bool saved);

  storage::RecordStore& records_;
  Contents contents_;
  uint64_t bytes_ = 0;
};

}  // namespace stepwell::server
