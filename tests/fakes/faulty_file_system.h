#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <random>
#include <string>

#include "absl/synchronization/mutex.h"
#include "storage/file_system.h"

namespace stepwell::storage {

// A disk on the heap that fills, fails and loses power. The same seed and calls give the same
// results. Zeros take no memory. Thread-safe; must outlive its open files.
class FaultyFileSystem final : public FileSystem {
 public:
  enum class Operation {
    kOpen,
    kList,
    kRead,
    // These and the rest change the disk.
    kCreate,
    kWrite,
    kResize,
    kSync,
    kRename,
    kRemove,
    kMakeDirectory,
    kSyncDirectory,
  };
  // Runs before each operation, with no lock held, so it may block or call anything here. An error
  // is the operation's result, and then it has no effect, except that a write may leave a prefix.
  // A sync's error becomes Unavailable.
  using Hook = std::function<absl::Status(Operation operation, const Path& path)>;

  explicit FaultyFileSystem(uint64_t seed = 0);
  ~FaultyFileSystem() override;

  // Null for none.
  void SetHook(Hook hook);
  // Files count for their sizes, in whole blocks. It may be less than they take already.
  void SetCapacity(uint64_t bytes);
  uint64_t used_bytes() const;
  int open_files() const;

  // The process dies: the files that are open stop working. Nothing is lost, or made durable.
  void Crash();
  // As Crash, and each unsynced sector of 512 bytes becomes zeros or anything that it held since
  // the last sync. Each unsynced change to a size or to a directory may be undone, whatever the
  // others do. What remains is durable.
  void CutPower();

  // For looking at a file and damaging it. They bypass the hook and the capacity, and what they
  // change is durable. The file must exist, or for SetContents its directory.
  std::string Contents(const Path& path) const;
  void SetContents(const Path& path, const std::string& contents);
  void FlipBit(const Path& path, uint64_t bit);

  absl::StatusOr<std::unique_ptr<File>> Open(const Path& path, Mode mode) override;
  absl::Status Rename(const Path& from, const Path& to) override;
  absl::Status MakeDirectory(const Path& path) override;
  absl::StatusOr<std::vector<std::string>> List(const Path& directory) override;
  absl::Status Remove(const Path& path) override;
  absl::Status SyncDirectory(const Path& directory) override;
  Space SpaceOf(const Path& directory) override;

 private:
  struct Node;
  class OpenFile;

  absl::Status Ask(Operation operation, const Path& path) ABSL_LOCKS_EXCLUDED(mu_);
  // Null if there is none.
  std::shared_ptr<Node> Find(const Path& path) const ABSL_SHARED_LOCKS_REQUIRED(mu_);
  uint64_t FreeBytes() const ABSL_SHARED_LOCKS_REQUIRED(mu_);

  mutable absl::Mutex mu_;  // Guards every node too.
  const std::shared_ptr<Node> root_;
  std::mt19937_64 random_ ABSL_GUARDED_BY(mu_);
  std::shared_ptr<const Hook> hook_ ABSL_GUARDED_BY(mu_);
  uint64_t capacity_ ABSL_GUARDED_BY(mu_) = uint64_t{1} << 50;
  uint64_t crashes_ ABSL_GUARDED_BY(mu_) = 0;
  int open_files_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace stepwell::storage
