#include "server/replica/disk_budget.h"

#include <algorithm>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/partition/limits.h"
#include "server/tables/shortages.h"

namespace stepwell::server {

void DiskBudget::SetNextSnapshot(uint64_t model, uint64_t bytes) {
  const absl::MutexLock lock(&mu_);
  if (const auto known = next_snapshots_.extract(model)) sizes_.erase(sizes_.find(known.mapped()));
  if (bytes > 0) sizes_.insert(next_snapshots_[model] = bytes);
}

uint64_t DiskBudget::kept_free() const {
  const absl::MutexLock lock(&mu_);
  return KeptFree();
}

uint64_t DiskBudget::KeptFree() const {
  return kDiskMargin + std::max(for_snapshots_, sizes_.empty() ? 0 : *sizes_.rbegin());
}

uint64_t DiskBudget::Free(uint64_t measured) const {
  if (for_snapshots_ == 0 || measured >= free_before_snapshots_) return measured;
  return measured + std::min(free_before_snapshots_ - measured, for_snapshots_);
}

absl::Status DiskBudget::Check(uint64_t bytes, const char* purpose) const {
  const uint64_t free = Free(volume_.FreeBytes());
  const uint64_t needed = bytes + reserved_ + KeptFree();
  if (free >= needed) return absl::OkStatus();
  return ShortOfDisk(
      ResourceExhausted("the server's disk has ", FormatBytes(free), " free, and needs ",
                        FormatBytes(needed), " for ", purpose,
                        " and a snapshot; delete checkpoints or models, or enlarge the volume"),
      needed - free);
}

absl::Status DiskBudget::CheckRoom(uint64_t bytes, const char* purpose) const {
  const absl::MutexLock lock(&mu_);
  return Check(bytes, purpose);
}

absl::StatusOr<DiskBudget::Reservation> DiskBudget::Reserve(uint64_t bytes, const char* purpose) {
  const absl::MutexLock lock(&mu_);
  RETURN_IF_ERROR(Check(bytes, purpose));
  reserved_ += bytes;
  return Reservation(this, [this, bytes](const void* /*budget*/) {
    const absl::MutexLock relock(&mu_);
    reserved_ -= bytes;
    free_before_snapshots_ -= std::min(free_before_snapshots_, bytes);
  });
}

DiskBudget::Reservation DiskBudget::ReserveForSnapshot(uint64_t bytes) {
  bytes = std::max<uint64_t>(bytes, 1);
  const absl::MutexLock lock(&mu_);
  if (Free(volume_.FreeBytes()) < for_snapshots_ + bytes + kDiskMargin / 2) {
    // The wait has a timeout, since a follower may hold a reservation for a lead that has died.
    const auto none = +[](uint64_t* reserved) { return *reserved == 0; };
    mu_.AwaitWithTimeout(absl::Condition(none, &for_snapshots_), absl::Minutes(1));
  }
  free_before_snapshots_ = Free(volume_.FreeBytes());
  for_snapshots_ += bytes;
  return {this, [this, bytes](const void* /*budget*/) {
            const absl::MutexLock relock(&mu_);
            for_snapshots_ -= bytes;
          }};
}

}  // namespace stepwell::server
