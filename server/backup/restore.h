#pragma once

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "storage/file_system.h"
#include "storage/record_store.h"

namespace stepwell::server {

struct RestoreOptions {
  std::string source;  // As a backup's destination. Empty for no restore.
  std::string backup;  // The name of a backup or of a series. Empty for the newest.
  uint32_t shard = 0;
  uint32_t shards = 1;
  bool insecure = false;  // As in BackupOptions.
};

// Comes before a data directory, which is locked, is first opened. It fills the directory with one
// shard's part of a backup, in which every model will begin a new generation, and refuses one that
// has data. Without a source, it only refuses a directory whose restore was cut short. Blocks.
absl::Status RestoreIfAsked(storage::FileSystem& files, storage::RecordStores& stores,
                            const storage::FileSystem::Path& directory,
                            const RestoreOptions& options);

}  // namespace stepwell::server
