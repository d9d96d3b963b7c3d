#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "storage/record_store.h"

namespace stepwell::storage {

// Keeps records on the heap. They outlive the stores that Open returns, as a disk outlives a
// server.
class MemoryRecordStores : public RecordStores {
 public:
  // Is told the size of each write, of rows or of a whole record, before it is made. An error
  // fails it. It is called with no lock held, on whichever thread writes.
  using WriteHook = std::function<absl::Status(uint64_t bytes)>;

  std::unique_ptr<RecordStore> Open(const std::filesystem::path& directory) override;

  // Null for none.
  void SetWriteHook(WriteHook hook);
  // Drops the records of the stores at or under a path.
  void Forget(const std::filesystem::path& directory_prefix);
  // The size of all records, or of those at or under a path, as if they shared nothing.
  uint64_t bytes(const std::filesystem::path& directory_prefix = {}) const;

 private:
  struct Contents;
  class Database;
  class Store;

  absl::Status BeforeWrite(uint64_t bytes);

  mutable absl::Mutex mu_;
  WriteHook hook_ ABSL_GUARDED_BY(mu_);
  // By directory and key.
  std::map<std::filesystem::path, std::map<std::string, std::shared_ptr<const Contents>>> records_
      ABSL_GUARDED_BY(mu_);
};

}  // namespace stepwell::storage
