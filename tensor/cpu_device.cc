#include "tensor/cpu_device.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <bit>
#include <new>

#include "base/check.h"
#include "tensor/chunks.h"

namespace stepwell {
namespace {

constexpr size_t kPooledBytes = kChunkElements * sizeof(float);
constexpr size_t kSlabBytes = 8 * kPooledBytes;  // One huge page.
constexpr uint8_t kAllUsed = 0xff;
constexpr std::align_val_t kAlignment{64};

// Batches of rows are a little short of a chunk, and on the heap they leave it full of holes.
bool IsPooled(size_t bytes) { return bytes <= kPooledBytes && bytes >= kPooledBytes / 16 * 15; }

size_t OffsetInSlab(const std::byte* data) {
  return reinterpret_cast<uintptr_t>(data) % kSlabBytes;
}

// A huge page has to be aligned to its size, so this maps twice as much and trims both ends.
std::byte* MapSlab() {
  void* mapped =
      mmap(nullptr, 2 * kSlabBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  STEPWELL_CHECK(mapped != MAP_FAILED);
  auto* start = static_cast<std::byte*>(mapped);
  const size_t before = kSlabBytes - OffsetInSlab(start);
  std::byte* slab = start + before;
  munmap(start, before);
  if (before < kSlabBytes) munmap(slab + kSlabBytes, kSlabBytes - before);
  madvise(slab, kSlabBytes, MADV_HUGEPAGE);
  return slab;
}

}  // namespace

CpuDevice::~CpuDevice() {
  absl::MutexLock lock(&mu_);
  STEPWELL_CHECK(mu_.AwaitWithTimeout(absl::Condition(
                                          +[](size_t* live) { return *live == 0; }, &live_buffers_),
                                      absl::Seconds(30)));
  UnmapEmptySlabs(/*only_idle=*/false);
}

void CpuDevice::Trim() {
  absl::MutexLock lock(&mu_);
  UnmapEmptySlabs(/*only_idle=*/true);
  for (auto& [address, slab] : slabs_) slab.idle = slab.used == 0;
}

uint64_t CpuDevice::held_bytes() const {
  absl::MutexLock lock(&mu_);
  return held_bytes_;
}

std::byte* CpuDevice::Acquire(size_t bytes) {
  absl::MutexLock lock(&mu_);
  ++live_buffers_;
  if (!IsPooled(bytes)) {
    held_bytes_ += bytes;
    if (held_bytes_ > limit_) UnmapEmptySlabs(/*only_idle=*/false);
    return static_cast<std::byte*>(::operator new(bytes, kAlignment));
  }
  if (vacant_.empty()) {
    vacant_.insert(MapSlab());
    held_bytes_ += kSlabBytes;
  }
  std::byte* address = *vacant_.begin();
  Slab& slab = slabs_[address];
  const int index = std::countr_one(slab.used);
  slab.used |= 1U << index;
  slab.idle = false;
  if (slab.used == kAllUsed) vacant_.erase(vacant_.begin());
  std::byte* data = address + index * kPooledBytes;
  ASAN_UNPOISON_MEMORY_REGION(data, bytes);
  return data;
}

void CpuDevice::Release(std::byte* data, size_t bytes) {
  absl::MutexLock lock(&mu_);
  --live_buffers_;
  if (!IsPooled(bytes)) {
    held_bytes_ -= bytes;
    ::operator delete(data, kAlignment);
    return;
  }
  ASAN_POISON_MEMORY_REGION(data, kPooledBytes);
  const size_t offset = OffsetInSlab(data);
  slabs_[data - offset].used &= ~(1U << (offset / kPooledBytes));
  vacant_.insert(data - offset);
}

void CpuDevice::UnmapEmptySlabs(bool only_idle) {
  for (auto it = vacant_.begin(); it != vacant_.end();) {
    const Slab& slab = slabs_[*it];
    if (slab.used != 0 || (only_idle && !slab.idle)) {
      ++it;
      continue;
    }
    ASAN_UNPOISON_MEMORY_REGION(*it, kSlabBytes);
    munmap(*it, kSlabBytes);
    held_bytes_ -= kSlabBytes;
    slabs_.erase(*it);
    it = vacant_.erase(it);
  }
}

}  // namespace stepwell
