#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>

#include "absl/status/statusor.h"
#include "server/backup/restore.h"
#include "storage/volume/volume.h"

namespace stepwell::server {

// A server's data directory, which it has to itself for as long as this lives. Calls block, and
// their errors name the directory.
class DataDirectory {
 public:
  // Makes it if it is missing, and restores or migrates it if need be.
  static absl::StatusOr<std::unique_ptr<DataDirectory>> Take(const std::filesystem::path& path,
                                                             uint64_t rocksdb_bytes,
                                                             const RestoreOptions& restore);

  std::filesystem::path scratch() const { return path_ / "scratch"; }

  // Only one volume may be open at a time, and it must not outlive this object.
  absl::StatusOr<std::unique_ptr<storage::Volume>> OpenVolume();

  // When the volume was made, in nanoseconds of Unix time, or 0 if the file system cannot say. A
  // copy of its files has a different time. Call it after OpenVolume.
  int64_t Born() const;

 private:
  explicit DataDirectory(std::filesystem::path path);
  absl::Status About(const absl::Status& status) const;

  const std::filesystem::path path_;
  const std::unique_ptr<storage::FileSystem> files_;
  storage::DirectoryLock lock_;
  std::unique_ptr<storage::RecordStores> stores_;
};

}  // namespace stepwell::server
