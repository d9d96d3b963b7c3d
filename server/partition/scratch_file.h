#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>

#include "absl/status/statusor.h"

namespace stepwell::server {

// A file with no name, which is never synced and goes with this object or the process. Thread-safe.
// Its calls block, and fail with ResourceExhausted if the disk is full and Unavailable otherwise.
class ScratchFile {
 public:
  static absl::StatusOr<std::unique_ptr<ScratchFile>> Create(
      const std::filesystem::path& directory);

  explicit ScratchFile(int descriptor) : descriptor_(descriptor) {}
  ScratchFile(const ScratchFile&) = delete;
  ScratchFile& operator=(const ScratchFile&) = delete;
  ~ScratchFile();

  absl::Status Write(uint64_t offset, std::span<const std::byte> bytes) const;
  absl::Status Read(uint64_t offset, std::span<std::byte> out) const;

  // Gives an empty file `size` bytes of the disk, and maps them. The caller unmaps them, and may do
  // so after this object has gone.
  absl::StatusOr<std::byte*> Map(size_t size) const;

 private:
  absl::Status CheckRoom(size_t size) const;

  const int descriptor_;
};

}  // namespace stepwell::server
