#include "server/model/context.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/shard/limits.h"

namespace stepwell::server {

Context::Context(storage::Volume& volume, const ModelOptions& options, Observer& observer)
    : options(options),
      volume(volume),
      observer(observer),
      workspace(options.tensor_memory, options.threads, options.scratch_dir) {}

absl::StatusOr<uint64_t> Context::NewGeneration() {
  const absl::MutexLock lock(&label_mu_);
  stored::VolumeLabel label = volume.label();
  label.set_last_generation(
      std::max<uint64_t>(label.last_generation() + 1, absl::ToUnixMicros(absl::Now())));
  RETURN_IF_ERROR(volume.SaveLabel(label));
  return label.last_generation();
}

absl::Status Context::SetUnjournaled(bool unjournaled) {
  const absl::MutexLock lock(&label_mu_);
  stored::VolumeLabel label = volume.label();
  if (label.unjournaled() == unjournaled) return absl::OkStatus();
  label.set_unjournaled(unjournaled);
  return volume.SaveLabel(label);
}

void Context::SetSnapshotBytes(uint64_t model, uint64_t bytes) {
  const absl::MutexLock lock(&sizes_mu_);
  snapshot_bytes_[model] = bytes;
  if (bytes == 0) snapshot_bytes_.erase(model);
  uint64_t largest = 0;
  for (const auto& [id, size] : snapshot_bytes_) largest = std::max(largest, size);
  largest_snapshot_ = largest;
}

absl::Status Context::CheckDiskRoom(uint64_t bytes, const char* purpose) const {
  const uint64_t free = volume.FreeBytes();
  const uint64_t needed = bytes + largest_snapshot_ + kDiskMargin;
  if (free >= needed) return absl::OkStatus();
  return ResourceExhausted("the server's disk has ", FormatBytes(free), " free, and needs ",
                           FormatBytes(needed), " for ", purpose,
                           " and a snapshot; delete checkpoints or models, or enlarge the volume");
}

}  // namespace stepwell::server
