#pragma once

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "storage/file_system.h"
#include "storage/record_store.h"

namespace stepwell::server {

struct RestoreOptions {
  std::string source;  // s3://BUCKET/PREFIX, or a directory. Empty for no restore.
  std::string backup;  // The name of a backup or of a series. Empty for the newest.
  uint32_t shard = 0;
  uint32_t shards = 1;
  bool insecure = false;  // As in BackupOptions.
};

// Fills an empty data directory with one shard's part of a backup, and refuses a directory that has
// data. Every restored model begins a new generation. Without a source, it only refuses a directory
// whose restore was cut short. Call it after locking the directory and before opening it. Blocks.
absl::Status RestoreIfAsked(storage::FileSystem& files, storage::RecordStores& stores,
                            const storage::FileSystem::Path& directory,
                            const RestoreOptions& options);

}  // namespace stepwell::server
