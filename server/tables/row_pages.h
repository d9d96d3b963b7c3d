#pragma once

#include <boost/dynamic_bitset.hpp>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "server/tables/row_batch.h"
#include "tensor/buffer.h"
#include "tensor/chunks.h"

namespace stepwell::server {

// The start of a row as a table keeps it, in memory and in a row store. Its floats follow,
// padded with a zero to an even count.
struct Record {
  int64_t id;
  int64_t touched;  // The step that last did, or kNeverTouched.

  // Of a record that need not be aligned.
  static Record HeadOf(std::span<const std::byte> bytes) {
    Record head{};
    std::memcpy(&head, bytes.data(), sizeof(head));
    return head;
  }

  float* floats() { return reinterpret_cast<float*>(this + 1); }

  // Whether it counts, if rows that were last touched before `oldest` have expired.
  bool IsLive(int64_t oldest) const { return touched >= oldest; }
};

// Some of the slots of a RowPages.
using SlotSet = boost::dynamic_bitset<uint64_t>;

// Numbered slots for records of one width, in pages that never move. Copies share the pages.
class RowPages {
 public:
  static constexpr size_t kPageBytes = kChunkElements * sizeof(float);

  explicit RowPages(size_t width)
      : width_(width),
        record_bytes_(sizeof(Record) + (width + width % 2) * sizeof(float)),
        per_page_(kPageBytes / record_bytes_) {}

  size_t width() const { return width_; }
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

  // Starts to bring the first `size` bytes of a record into the CPU's cache.
  void Prefetch(uint32_t slot, size_t size) const {
    const std::byte* const start = bytes(slot).data();
    for (size_t offset = 0; offset < size; offset += 64) __builtin_prefetch(start + offset);
  }

 private:
  size_t width_;
  size_t record_bytes_;
  uint32_t per_page_;
  std::vector<BufferRef> pages_;
  std::vector<std::byte*> starts_;
};

}  // namespace stepwell::server
