#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "google/protobuf/message_lite.h"
#include "tensor/cpu_device.h"

namespace stepwell::storage {

// The unit in which disks write. A power cut harms no block but those that were being written.
inline constexpr uint64_t kBlockBytes = 4096;

constexpr uint64_t RoundUpToBlocks(uint64_t bytes) {
  return (bytes + kBlockBytes - 1) / kBlockBytes * kBlockBytes;
}

// An open file, for one thread at a time. Errors are typed as FileSystem's are.
class File {
 public:
  virtual ~File() = default;

  virtual absl::StatusOr<uint64_t> Size() = 0;
  // Fills `out`. DataLoss if the file ends first.
  virtual absl::Status Read(uint64_t offset, std::span<std::byte> out) = 0;
  // A failure may leave a prefix written. A large write of whole blocks, from memory that is
  // aligned to a block, bypasses the page cache where the file system allows that.
  virtual absl::Status Write(uint64_t offset, std::span<const std::byte> bytes) = 0;
  // As Write, for several pieces that lie back to back in the file.
  virtual absl::Status WritePieces(uint64_t offset,
                                   std::span<const std::span<const std::byte>> pieces);
  // Cuts the file, or extends it with zeros and reserves their room where the file system can.
  virtual absl::Status Resize(uint64_t size) = 0;
  // Makes the contents and the size durable, but not the name. A failure leaves them in doubt, so
  // it is always Unavailable.
  virtual absl::Status Sync() = 0;
};

// The files that logs and the catalog are made of. A simulation puts a faulty disk in its place.
//
// Thread-safe, and every call may block. Errors are typed by their code:
//   NotFound           there is no such file or directory
//   ResourceExhausted  the disk is full, or a quota is used up
//   Unavailable        any other failure
class FileSystem {
 public:
  using Path = std::filesystem::path;

  struct Space {
    uint64_t capacity = 0;
    uint64_t free = UINT64_MAX;  // A file system that cannot say is not taken for full.
  };

  // kCreate makes an empty file, in place of any that is there.
  enum class Mode { kRead, kWrite, kCreate };

  virtual ~FileSystem() = default;

  virtual absl::StatusOr<std::unique_ptr<File>> Open(const Path& path, Mode mode) = 0;
  // Atomically gives a file or a directory another name in the same directory, and replaces any
  // file of that name. Not durable until the directory is synced.
  virtual absl::Status Rename(const Path& from, const Path& to) = 0;
  // Creates a directory and its missing parents, durably. It may exist already.
  virtual absl::Status MakeDirectory(const Path& path) = 0;
  // The names in a directory, in no set order.
  virtual absl::StatusOr<std::vector<std::string>> List(const Path& directory) = 0;
  // Removes a file, or a directory with all that is in it. It need not exist. Not durable until
  // the directory above is synced.
  virtual absl::Status Remove(const Path& path) = 0;
  // As with File::Sync, a failure is never ResourceExhausted.
  virtual absl::Status SyncDirectory(const Path& directory) = 0;
  // Cheap enough to ask at every step.
  virtual Space SpaceOf(const Path& directory) = 0;

  // Memory in which to gather large writes. It outlives the files.
  Device& write_buffers() { return write_buffers_; }

 private:
  CpuDevice write_buffers_{uint64_t{8} << 20};
};

// The real file system. Its files and directories are private to the user. `on_no_direct_io` is
// called the first time that direct I/O is refused, on any thread.
std::unique_ptr<FileSystem> NewPosixFileSystem(std::function<void()> on_no_direct_io = [] {});

// Locks a directory against any other holder, in this process or another, without writing to it.
// Does not wait: fails with Unavailable if the directory is already locked.
using DirectoryLock = std::shared_ptr<const void>;
absl::StatusOr<DirectoryLock> LockDirectory(const FileSystem::Path& directory);

// Replaces the file at `path` with `message`, atomically and durably. The file has two checksummed
// copies, so it outlasts damage to either. After ResourceExhausted nothing has changed. After any
// other failure the file may be the old one or the new.
absl::Status WriteMessageFile(FileSystem& files, const FileSystem::Path& path,
                              const google::protobuf::MessageLite& message);
// DataLoss if neither copy is whole.
absl::Status ReadMessageFile(FileSystem& files, const FileSystem::Path& path,
                             google::protobuf::MessageLite& message);

}  // namespace stepwell::storage
