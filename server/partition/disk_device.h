#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <set>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "tensor/buffer.h"

namespace stepwell::server {

// Chunks of floats in mapped scratch files. A step rewrites every chunk, which a file does in
// place, while a database would copy it several times. A chunk counts towards the process's memory
// from when it is touched until Rest. Rest also takes a checksum, which IsIntact compares.
class DiskDevice final : public Device {
 public:
  // Keep it until the chunks have been allocated. Null stands for none.
  using Reservation = std::shared_ptr<const void>;

  explicit DiskDevice(std::filesystem::path directory) : directory_(std::move(directory)) {}

  // Takes room on the disk for that many more chunks. Only a few at a time may be allocated without
  // it, since on a full disk those take memory that no budget counts.
  absl::StatusOr<Reservation> Reserve(size_t chunks) ABSL_LOCKS_EXCLUDED(mu_);

  void Rest(const Buffer& buffer) override;
  // False if `buffer` is on a disk device, and has changed since it was put to rest.
  static bool IsIntact(const Buffer& buffer);

 private:
  struct Slab {
    size_t bytes = 0;
    size_t in_use = 0;  // Chunks.
  };

  std::byte* Acquire(size_t bytes) override;
  void Release(std::byte* data, size_t bytes) override;
  absl::Status MapSlab() ABSL_LOCKS_EXCLUDED(mu_);
  void AddSlab(std::byte* start, size_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Unmaps the empty slabs that no reservation needs.
  void Trim() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const std::filesystem::path directory_;
  absl::Mutex mu_;
  std::map<std::byte*, Slab> slabs_ ABSL_GUARDED_BY(mu_);
  std::set<std::byte*> vacant_ ABSL_GUARDED_BY(mu_);
  std::map<const std::byte*, uint64_t> checksums_ ABSL_GUARDED_BY(mu_);
  size_t reserved_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace stepwell::server
