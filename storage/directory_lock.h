#pragma once

#include <filesystem>
#include <utility>

#include "absl/status/statusor.h"

namespace stepwell::storage {

// Keeps a directory from any other holder, in this process or another, without writing to it.
class DirectoryLock {
 public:
  // Does not wait: fails with Unavailable if the directory is taken.
  static absl::StatusOr<DirectoryLock> Acquire(const std::filesystem::path& directory);

  DirectoryLock(DirectoryLock&& other) noexcept
      : descriptor_(std::exchange(other.descriptor_, -1)) {}
  DirectoryLock& operator=(DirectoryLock&&) = delete;
  ~DirectoryLock();

 private:
  explicit DirectoryLock(int descriptor) : descriptor_(descriptor) {}

  int descriptor_;
};

}  // namespace stepwell::storage
