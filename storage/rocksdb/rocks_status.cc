#include "storage/rocksdb/rocks_status.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <string>

#include "base/errors.h"

namespace stepwell::storage {

absl::Status FromRocks(const rocksdb::Status& status) {
  if (status.ok()) return absl::OkStatus();
  std::string message = status.ToString();
  std::ranges::replace(message, '\n', ' ');
  if (status.IsNoSpace()) return ResourceExhausted("the disk is full: ", message);
  if (status.IsCorruption() || status.IsPathNotFound()) return StateLost(message);
  return Unavailable(message);
}

void WarnIfNotFreed(const rocksdb::Status& status) {
  if (status.ok() || status.IsPathNotFound()) return;
  spdlog::warn("Could not free disk space: {}", status.ToString());
}

}  // namespace stepwell::storage
