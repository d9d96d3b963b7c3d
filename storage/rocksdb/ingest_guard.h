#pragma once

#include <rocksdb/file_system.h>

#include <map>
#include <string>

#include "absl/synchronization/mutex.h"

namespace stepwell::storage {

// Keeps the file of an ingestion that has failed. RocksDB would delete it even if only the sync of
// the manifest failed, and could then never open again should that manifest name it after all. If
// it does not, the next opening deletes the file. Thread-safe.
class IngestGuard final : public rocksdb::FileSystemWrapper {
 public:
  using FileSystemWrapper::FileSystemWrapper;

  const char* Name() const override { return "IngestGuard"; }

  rocksdb::IOStatus LinkFile(const std::string& source, const std::string& link,
                             const rocksdb::IOOptions& options,
                             rocksdb::IODebugContext* debug) override {
    rocksdb::IOStatus status = target()->LinkFile(source, link, options, debug);
    const absl::MutexLock lock(&mu_);
    if (status.ok()) sources_[link] = source;
    return status;
  }

  // An ingestion ends by deleting the source if it has succeeded, and the link if not.
  rocksdb::IOStatus DeleteFile(const std::string& path, const rocksdb::IOOptions& options,
                               rocksdb::IODebugContext* debug) override {
    absl::ReleasableMutexLock lock(&mu_);
    if (sources_.erase(path) > 0) return rocksdb::IOStatus::OK();
    std::erase_if(sources_, [&](const auto& entry) { return entry.second == path; });
    lock.Release();
    return target()->DeleteFile(path, options, debug);
  }

 private:
  absl::Mutex mu_;
  std::map<std::string, std::string> sources_ ABSL_GUARDED_BY(mu_);  // By link.
};

}  // namespace stepwell::storage
