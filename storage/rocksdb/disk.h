#pragma once

#include <rocksdb/env.h>

#include <atomic>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "base/random_id.h"

namespace stepwell::storage {

// `status` on one line, under the code that Recorder documents. A missing file is DataLoss.
absl::Status FromRocks(const rocksdb::Status& status);

// Files and directories, through RocksDB's Env. Thread-safe.
class RocksDisk {
 public:
  using Path = std::filesystem::path;
  struct RemoveAll {
    void operator()(const Path* path) const;
  };
  // A temporary directory, which is removed with all that is in it. After a crash, Sweep does that.
  using Scratch = std::unique_ptr<const Path, RemoveAll>;

  explicit RocksDisk(rocksdb::Env& env) : env(env) {}

  // Creates `parent` as well, durably, if it is missing.
  absl::StatusOr<Scratch> NewScratch(const Path& parent);
  // Renames a directory to make it temporary.
  absl::StatusOr<Scratch> Discard(const Path& directory);
  // Removes the temporary directories that earlier processes left in `parent`.
  void Sweep(const Path& parent) const;

  // The names in `directory`. Empty if there is no such directory.
  absl::StatusOr<std::vector<std::string>> List(const Path& directory) const;
  // Fills `out`. DataLoss if the file ends first.
  absl::Status Read(const Path& file, uint64_t offset, std::span<std::byte> out) const;
  absl::Status SyncDirectory(const Path& directory) const;
  // Makes a hard link or, where that is not allowed, a synced copy. `to` must not exist.
  absl::Status Link(const Path& from, const Path& to) const;

  rocksdb::Env& env;

 private:
  absl::Status MakeDurably(const Path& directory) ABSL_EXCLUSIVE_LOCKS_REQUIRED(making_);
  Scratch NameScratch(const Path& parent);

  const uint64_t run_ = RandomId();
  std::atomic<uint64_t> scratches_ = 0;
  absl::Mutex making_;  // So that nobody builds on a directory before it is durable.
};

}  // namespace stepwell::storage
