#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>

#include "absl/status/statusor.h"

namespace stepwell::storage {

// An open file. It stays readable if its name is replaced or removed. Any thread may read it, and
// one at a time write to it. Calls block, and their errors are typed as Recorder's are.
class SharedFile {
 public:
  // For reading. It must be a regular file, since its parts are read in any order.
  static absl::StatusOr<std::shared_ptr<SharedFile>> Open(const std::filesystem::path& path);

  // An empty file in `folder` that has no name, and so goes with this object or the process. With
  // an empty `folder`, it is a temporary one.
  static absl::StatusOr<std::shared_ptr<SharedFile>> Unnamed(const std::filesystem::path& folder);
  // An unnamed file in the temporary directory, which only this user can read. If that directory
  // cannot be written to, as in a read-only container, the file is in memory, and refuses to grow
  // past 1 GiB.
  static absl::StatusOr<std::shared_ptr<SharedFile>> Temporary();
  // A temporary file with all that can be read from `descriptor`, which may be a pipe.
  static absl::StatusOr<std::shared_ptr<SharedFile>> Drain(int descriptor);

  SharedFile(int descriptor, uint64_t size) : descriptor_(descriptor), size_(size) {}
  SharedFile(const SharedFile&) = delete;
  SharedFile& operator=(const SharedFile&) = delete;
  ~SharedFile();

  int descriptor() const { return descriptor_; }
  uint64_t size() const { return size_; }

  // DataLoss if the file ends first.
  absl::Status Read(uint64_t offset, std::span<std::byte> out) const;
  absl::Status Append(std::span<const std::byte> bytes) { return Write(size_, bytes); }
  absl::Status Write(uint64_t offset, std::span<const std::byte> bytes);
  // Lengthens the file to `size`, with zeros.
  absl::Status Grow(uint64_t size);

  // Gives an unnamed file the name `path`, in its folder, atomically and durably.
  absl::Status Publish(const std::filesystem::path& path);

 private:
  static absl::StatusOr<std::shared_ptr<SharedFile>> Create(const std::filesystem::path& folder,
                                                            mode_t mode);
  absl::Status CheckRoom(uint64_t size) const;

  const int descriptor_;
  uint64_t size_;
  bool in_memory_ = false;
  std::filesystem::path interim_name_;  // Set if the file system lacks O_TMPFILE.
};

// The start of the names that files have for a moment before they are published.
inline constexpr const char* kInterimPrefix = ".stepwell-tmp-";

absl::Status SyncFolder(const std::filesystem::path& path);

// The status for the errno of a system call that failed.
absl::Status FileError(int error);

}  // namespace stepwell::storage
