#pragma once

#include <rocksdb/env.h>

#include <cstdint>
#include <filesystem>
#include <set>
#include <string>
#include <utility>

#include "absl/status/status.h"

namespace stepwell::storage {

// Makes the names in `directory` durable.
absl::Status SyncDirectory(rocksdb::Env& env, const std::filesystem::path& directory);

// A directory of files that are named by number. Thread-safe.
class Folder {
 public:
  Folder(rocksdb::Env& env, std::filesystem::path path) : env_(env), path_(std::move(path)) {}

  rocksdb::Env& env() const { return env_; }
  std::string File(uint64_t number) const { return path_ / std::to_string(number); }

  // Creates the directory if need be, and deletes every numbered file in it but those in `keep`.
  absl::Status Sweep(const std::set<uint64_t>& keep) const;

  absl::Status Sync() const { return SyncDirectory(env_, path_); }

  // Deletes a file if it exists. One that resists is left for the next Sweep.
  void Discard(uint64_t number) const;

 private:
  rocksdb::Env& env_;
  const std::filesystem::path path_;
};

}  // namespace stepwell::storage
