#pragma once

#include <cstddef>
#include <filesystem>
#include <map>
#include <set>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "tensor/buffer.h"

namespace stepwell::server {

// Chunks of floats in mapped scratch files. A step rewrites every one of them, which a file takes
// in place and a database would copy several times. They count towards the process's memory only
// from being touched until they are put to rest. If the disk is full, main memory stands in for it.
class DiskDevice final : public Device {
 public:
  explicit DiskDevice(std::filesystem::path directory) : directory_(std::move(directory)) {}

  void Rest(const Buffer& buffer) override;

 private:
  std::byte* Acquire(size_t bytes) override;
  void Release(std::byte* data, size_t bytes) override;
  std::byte* MapSlab() const;

  const std::filesystem::path directory_;
  absl::Mutex mu_;
  std::map<std::byte*, size_t> slabs_ ABSL_GUARDED_BY(mu_);  // How many chunks each has in use.
  std::set<std::byte*> vacant_ ABSL_GUARDED_BY(mu_);
};

}  // namespace stepwell::server
