#include "server/partition/disk_device.h"

#include <sys/mman.h>

#include <iterator>

#include "base/check.h"
#include "server/partition/scratch_file.h"
#include "tensor/chunks.h"

namespace stepwell::server {
namespace {

constexpr size_t kPlaceBytes = kChunkElements * sizeof(float);
constexpr size_t kFileBytes = 128 * kPlaceBytes;

}  // namespace

// A shared mapping keeps its contents through this.
void DiskDevice::Rest(const Buffer& buffer) {
  madvise(buffer.bytes().data(), kPlaceBytes, MADV_DONTNEED);
}

std::byte* DiskDevice::MapSlab() const {
  if (const auto file = ScratchFile::Create(directory_); file.ok()) {
    if (const absl::StatusOr<std::byte*> slab = (*file)->Map(kFileBytes); slab.ok()) return *slab;
  }
  void* const slab =
      mmap(nullptr, kFileBytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  STEPWELL_CHECK(slab != MAP_FAILED);
  return static_cast<std::byte*>(slab);
}

std::byte* DiskDevice::Acquire(size_t bytes) {
  STEPWELL_CHECK(bytes <= kPlaceBytes);
  const absl::MutexLock lock(&mu_);
  if (vacant_.empty()) {
    std::byte* const slab = MapSlab();
    slabs_[slab] = 0;
    for (size_t offset = 0; offset < kFileBytes; offset += kPlaceBytes)
      vacant_.insert(slab + offset);
  }
  std::byte* const place = vacant_.extract(vacant_.begin()).value();
  ++std::prev(slabs_.upper_bound(place))->second;
  return place;
}

void DiskDevice::Release(std::byte* data, size_t /*bytes*/) {
  const absl::MutexLock lock(&mu_);
  vacant_.insert(data);
  const auto slab = std::prev(slabs_.upper_bound(data));
  if (--slab->second > 0) return;
  vacant_.erase(vacant_.find(slab->first), vacant_.lower_bound(slab->first + kFileBytes));
  munmap(slab->first, kFileBytes);
  slabs_.erase(slab);
}

}  // namespace stepwell::server
