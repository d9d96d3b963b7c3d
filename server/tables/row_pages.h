#pragma once

#include <boost/dynamic_bitset.hpp>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "server/tables/row_batch.h"
#include "storage/row_store.h"
#include "tensor/buffer.h"
#include "tensor/chunks.h"

namespace stepwell::server {

// The head of a row as a table keeps it, in memory and in a row store. Its columns follow.
struct Record {
  int64_t id = 0;
  int64_t touched = kNeverTouched;  // The step that last did, by which it ages.
  // The first step that is sure to show it as it is. kNeverTouched if there is no such row.
  int64_t changed = kNeverTouched;

  // Of a record that need not be aligned.
  static Record HeadOf(std::span<const std::byte> bytes) {
    Record head;
    std::memcpy(&head, bytes.data(), sizeof(head));
    return head;
  }

  bool exists() const { return changed != kNeverTouched; }

  std::byte* columns() { return reinterpret_cast<std::byte*>(this + 1); }
  const std::byte* columns() const { return reinterpret_cast<const std::byte*>(this + 1); }

  // Starts to bring its first `size` bytes into the CPU's cache.
  void Prefetch(size_t size) const {
    const auto* const start = reinterpret_cast<const std::byte*>(this);
    for (size_t offset = 0; offset < size; offset += 64) __builtin_prefetch(start + offset);
    __builtin_prefetch(start + size - 1);
  }
};

static_assert(offsetof(Record, changed) == storage::RowStore::kChangedOffset);

// Some of the slots of a RowPages.
using SlotSet = boost::dynamic_bitset<uint64_t>;

// Numbered slots for records of one size, in pages that never move. Copies share the pages.
class RowPages {
 public:
  static constexpr size_t kPageBytes = kChunkElements * sizeof(float);

  explicit RowPages(size_t record_bytes)
      : record_bytes_(record_bytes), per_page_(kPageBytes / record_bytes_) {}

  size_t record_bytes() const { return record_bytes_; }
  uint32_t per_page() const { return per_page_; }
  size_t size() const { return pages_.size() * per_page_; }

  void AddPage(Device& device) {
    starts_.push_back(
        pages_.emplace_back(device.Allocate(kPageBytes, {.operation = "table"}))->bytes().data());
  }

  Record& operator[](uint32_t slot) const { return *reinterpret_cast<Record*>(bytes(slot).data()); }

  std::span<std::byte> bytes(uint32_t slot) const {
    return {starts_[slot / per_page_] + slot % per_page_ * record_bytes_, record_bytes_};
  }

  // Leaves the first `slots`, which fill whole pages.
  void Truncate(size_t slots) {
    pages_.resize(slots / per_page_);
    starts_.resize(pages_.size());
  }

 private:
  size_t record_bytes_;
  uint32_t per_page_;
  std::vector<BufferRef> pages_;
  std::vector<std::byte*> starts_;
};

}  // namespace stepwell::server
