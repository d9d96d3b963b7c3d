#pragma once

#include <rocksdb/env.h>
#include <rocksdb/file_system.h>

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "absl/synchronization/mutex.h"

namespace stepwell::testing {

// The real disk, except that it fails on demand and knows what has been synced. Thread-safe.
class FaultyDisk final : public rocksdb::FileSystemWrapper {
 public:
  enum class Fault {
    // A write stores half of its bytes, and reports ENOSPC.
    kFull,
    // The same with EDQUOT.
    kQuota,
    // A link reports EPERM.
    kNoLinks,
    // A sync, of a file or a directory, reports EIO.
    kSyncFails,
    // No file can be opened for writing.
    kReadOnly,
  };

  FaultyDisk() : FileSystemWrapper(rocksdb::FileSystem::Default()) {}

  // Until Heal, `fault` strikes every file whose path contains `where`, once it has let
  // `spared` chances go by.
  void Inject(Fault fault, const std::string& where, size_t spared = 0);
  void Heal();

  // Copies an idle directory as a power cut would leave it: each directory has the entries, and
  // each file the bytes, that it had when it was last synced.
  void CopySynced(const std::filesystem::path& from, const std::filesystem::path& to);
  size_t syncs() const { return syncs_; }

  const char* Name() const override { return "FaultyDisk"; }
  rocksdb::IOStatus NewWritableFile(const std::string& path, const rocksdb::FileOptions& options,
                                    std::unique_ptr<rocksdb::FSWritableFile>* file,
                                    rocksdb::IODebugContext* debug) override;
  rocksdb::IOStatus ReopenWritableFile(const std::string& path, const rocksdb::FileOptions& options,
                                       std::unique_ptr<rocksdb::FSWritableFile>* file,
                                       rocksdb::IODebugContext* debug) override;
  rocksdb::IOStatus NewDirectory(const std::string& path, const rocksdb::IOOptions& options,
                                 std::unique_ptr<rocksdb::FSDirectory>* directory,
                                 rocksdb::IODebugContext* debug) override;
  rocksdb::IOStatus LinkFile(const std::string& from, const std::string& to,
                             const rocksdb::IOOptions& options,
                             rocksdb::IODebugContext* debug) override;
  rocksdb::IOStatus CreateDir(const std::string& path, const rocksdb::IOOptions& options,
                              rocksdb::IODebugContext* debug) override;

 private:
  class File;
  class Directory;

  bool Strikes(Fault fault, const std::string& path);
  void NoteSynced(const std::string& path);

  absl::Mutex mu_;
  std::optional<Fault> fault_ ABSL_GUARDED_BY(mu_);
  std::string where_ ABSL_GUARDED_BY(mu_);
  size_t spared_ ABSL_GUARDED_BY(mu_) = 0;
  // By inode, which follows a file through links and renames.
  std::map<uint64_t, uint64_t> synced_bytes_ ABSL_GUARDED_BY(mu_);
  std::map<uint64_t, std::set<std::string>> synced_names_ ABSL_GUARDED_BY(mu_);
  std::atomic<size_t> syncs_ = 0;
};

}  // namespace stepwell::testing
