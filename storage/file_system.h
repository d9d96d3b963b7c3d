#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "google/protobuf/message_lite.h"

namespace stepwell::storage {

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

  virtual ~FileSystem() = default;

  // Creates a directory and its missing parents, durably. It may exist already.
  virtual absl::Status MakeDirectory(const Path& path) = 0;
  // The names in a directory, in no set order.
  virtual absl::StatusOr<std::vector<std::string>> List(const Path& directory) = 0;
  // Removes a file, or a directory with all that is in it. It need not exist. Not durable until
  // the directory above is synced.
  virtual absl::Status Remove(const Path& path) = 0;
  virtual absl::Status SyncDirectory(const Path& directory) = 0;
  // Cheap enough to ask at every step.
  virtual Space SpaceOf(const Path& directory) = 0;
};

// The machine's own.
std::unique_ptr<FileSystem> NewPosixFileSystem();

// Replaces the file at `path` with `message`, atomically and durably. The file has two checksummed
// copies, so it outlasts damage to either. After ResourceExhausted nothing has changed. After any
// other failure the file may be the old one or the new.
absl::Status WriteMessageFile(FileSystem& files, const FileSystem::Path& path,
                              const google::protobuf::MessageLite& message);
// DataLoss if neither copy is whole.
absl::Status ReadMessageFile(FileSystem& files, const FileSystem::Path& path,
                             google::protobuf::MessageLite& message);

}  // namespace stepwell::storage
