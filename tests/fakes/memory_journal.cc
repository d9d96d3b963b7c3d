#include "tests/fakes/memory_journal.h"

#include <algorithm>
#include <utility>

#include "base/copy.h"
#include "base/errors.h"
#include "base/status_macros.h"

namespace stepwell::storage {

struct MemoryJournal::Contents {
  stored::JournalEntry entry;
  std::vector<std::vector<std::byte>> chunks;
};

absl::Status MemoryJournal::Append(uint64_t model, uint64_t position,
                                   const stored::JournalEntry& entry,
                                   std::span<const BufferRef> chunks) {
  auto contents = std::make_shared<Contents>();
  contents->entry = entry;
  for (const BufferRef& chunk : chunks) {
    contents->chunks.emplace_back(chunk->bytes().begin(), chunk->bytes().end());
  }
  const absl::MutexLock lock(&mu_);
  logs_[model][position] = std::move(contents);
  return absl::OkStatus();
}

absl::Status MemoryJournal::Replay(uint64_t model, uint64_t after, Device& device, Visitor visit) {
  uint64_t expected = after;
  for (const auto& [position, contents] : EntriesAfter(model, after)) {
    if (position != ++expected) {
      return StateLost("journal of model ", model, ", entry ", expected, ": missing");
    }
    std::vector<BufferRef> chunks;
    chunks.reserve(contents->chunks.size());
    for (const std::vector<std::byte>& bytes : contents->chunks) {
      chunks.push_back(device.Allocate(bytes.size()));
      CopyBlock(bytes, chunks.back()->bytes().data());
    }
    RETURN_IF_ERROR(visit(position, contents->entry, [&] {
      return absl::StatusOr<std::vector<BufferRef>>(std::move(chunks));
    }));
  }
  return absl::OkStatus();
}

absl::Status MemoryJournal::Truncate(uint64_t model, uint64_t through) {
  const absl::MutexLock lock(&mu_);
  Log& log = logs_[model];
  log.erase(log.begin(), log.upper_bound(through));
  if (log.empty()) logs_.erase(model);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<uint64_t>> MemoryJournal::Models() {
  const absl::MutexLock lock(&mu_);
  std::vector<uint64_t> models;
  models.reserve(logs_.size());
  for (const auto& [model, log] : logs_) models.push_back(model);
  return models;
}

MemoryJournal::Log MemoryJournal::EntriesAfter(uint64_t model, uint64_t after) {
  const absl::MutexLock lock(&mu_);
  const auto log = logs_.find(model);
  if (log == logs_.end()) return {};
  return {log->second.upper_bound(after), log->second.end()};
}

}  // namespace stepwell::storage
