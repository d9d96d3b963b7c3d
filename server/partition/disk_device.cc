#include "server/partition/disk_device.h"

#include <sys/mman.h>
#include <xxhash.h>

#include <iterator>

#include "base/check.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "server/partition/scratch_file.h"
#include "server/tables/shortages.h"
#include "tensor/chunks.h"

namespace stepwell::server {
namespace {

constexpr size_t kPlaceBytes = kChunkElements * sizeof(float);
constexpr size_t kFileBytes = 128 * kPlaceBytes;

uint64_t ChecksumOf(const Buffer& buffer) {
  return XXH3_64bits(buffer.bytes().data(), buffer.size());
}

}  // namespace

absl::StatusOr<DiskDevice::Reservation> DiskDevice::Reserve(size_t chunks) {
  if (chunks == 0) return Reservation();
  const auto has_room = [this](size_t more) {
    const absl::MutexLock lock(&mu_);
    reserved_ += more;
    return vacant_.size() >= reserved_;
  };
  bool enough = has_room(chunks);
  Reservation reservation(this, [this, chunks](const void* /*device*/) {
    const absl::MutexLock lock(&mu_);
    reserved_ -= chunks;
    Trim();
  });
  for (; !enough; enough = has_room(0)) {
    const absl::Status mapped = MapSlab();
    if (absl::IsResourceExhausted(mapped)) {
      return ShortOfDisk(
          ResourceExhausted("the server's disk has no room for the tensors that are kept on it; ",
                            "delete checkpoints or models, or enlarge the volume"));
    }
    RETURN_IF_ERROR(mapped);
  }
  return reservation;
}

void DiskDevice::Rest(const Buffer& buffer) {
  const uint64_t checksum = ChecksumOf(buffer);
  madvise(buffer.bytes().data(), kPlaceBytes, MADV_DONTNEED);  // A shared mapping keeps its bytes.
  const absl::MutexLock lock(&mu_);
  checksums_[buffer.bytes().data()] = checksum;
}

bool DiskDevice::IsIntact(const Buffer& buffer) {
  auto* const disk = dynamic_cast<DiskDevice*>(&buffer.device());
  if (disk == nullptr) return true;
  const uint64_t checksum = ChecksumOf(buffer);
  const absl::MutexLock lock(&disk->mu_);
  const auto kept = disk->checksums_.find(buffer.bytes().data());
  return kept == disk->checksums_.end() || kept->second == checksum;
}

absl::Status DiskDevice::MapSlab() {
  ASSIGN_OR_RETURN(const auto file, ScratchFile::Create(directory_));
  ASSIGN_OR_RETURN(std::byte* const start, file->Map(kFileBytes));
  const absl::MutexLock lock(&mu_);
  AddSlab(start, kFileBytes);
  return absl::OkStatus();
}

void DiskDevice::AddSlab(std::byte* start, size_t bytes) {
  slabs_[start].bytes = bytes;
  for (size_t offset = 0; offset < bytes; offset += kPlaceBytes) vacant_.insert(start + offset);
}

std::byte* DiskDevice::Acquire(size_t bytes) {
  STEPWELL_CHECK(bytes <= kPlaceBytes);
  const absl::StatusOr<Reservation> room = [&]() -> absl::StatusOr<Reservation> {
    if (const absl::MutexLock lock(&mu_); !vacant_.empty()) return Reservation();
    return Reserve(1);
  }();
  const absl::MutexLock lock(&mu_);
  if (vacant_.empty()) {
    void* const spare =
        mmap(nullptr, kPlaceBytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    STEPWELL_CHECK(spare != MAP_FAILED);
    AddSlab(static_cast<std::byte*>(spare), kPlaceBytes);
  }
  std::byte* const place = vacant_.extract(vacant_.begin()).value();
  ++std::prev(slabs_.upper_bound(place))->second.in_use;
  return place;
}

void DiskDevice::Release(std::byte* data, size_t /*bytes*/) {
  const absl::MutexLock lock(&mu_);
  vacant_.insert(data);
  checksums_.erase(data);
  if (--std::prev(slabs_.upper_bound(data))->second.in_use == 0) Trim();
}

void DiskDevice::Trim() {
  for (auto each = slabs_.begin(); each != slabs_.end();) {
    const auto [start, slab] = *each;
    if (slab.in_use > 0 || vacant_.size() - slab.bytes / kPlaceBytes < reserved_) {
      ++each;
      continue;
    }
    vacant_.erase(vacant_.find(start), vacant_.lower_bound(start + slab.bytes));
    munmap(start, slab.bytes);
    each = slabs_.erase(each);
  }
}

}  // namespace stepwell::server
