#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "formats/memory_events.h"

namespace stepwell::server {

using MemoryEventRef = std::shared_ptr<const formats::MemoryEvent>;

// A memory log on disk. It keeps the earliest events, since a free means nothing without its
// allocation. Once it is full, or a write has failed, it ends with a count of all later events,
// which is rewritten as it grows. Not thread-safe; calls block.
class MemoryLogFile {
 public:
  static constexpr uint64_t kSmallestLimit = 4096;

  // The file never grows past `limit` bytes. A log that is there already becomes "PATH.previous",
  // so that a restart does not erase the reason for it.
  static absl::StatusOr<std::unique_ptr<MemoryLogFile>> Create(const std::filesystem::path& path,
                                                               uint64_t limit);

  MemoryLogFile(int descriptor, formats::MemoryFormat format, uint64_t limit)
      : descriptor_(descriptor), format_(format), limit_(limit) {}
  MemoryLogFile(const MemoryLogFile&) = delete;
  MemoryLogFile& operator=(const MemoryLogFile&) = delete;
  ~MemoryLogFile();

  void Append(std::span<const MemoryEventRef> events);

 private:
  // Makes `bytes` the end of the file, from `size_` on.
  absl::Status WriteTail(const std::string& bytes) const;
  void Close(const std::string& reason);

  const int descriptor_;
  const formats::MemoryFormat format_;
  const uint64_t limit_;
  uint64_t size_ = 0;  // Without the final count.
  bool closed_ = false;
  uint64_t left_out_ = 0;
};

}  // namespace stepwell::server
