#include "server/model/context.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/shard/limits.h"
#include "tensor/simd.h"

namespace stepwell::server {

Context::Context(storage::Volume& volume, const ModelOptions& options, Observer& observer)
    : options(options),
      volume(volume),
      observer(observer),
      workspace(options.tensor_memory, options.threads, options.scratch_dir,
                options.memory_observer, &volume) {}

absl::Status Context::EditLabel(absl::FunctionRef<void(stored::VolumeLabel&)> edit) {
  const absl::MutexLock lock(&label_mu_);
  stored::VolumeLabel label = volume.label();
  edit(label);
  return volume.SaveLabel(label);
}

absl::StatusOr<uint64_t> Context::NewGeneration() {
  uint64_t generation = 0;
  RETURN_IF_ERROR(EditLabel([&](stored::VolumeLabel& label) {
    generation = std::max<uint64_t>(label.last_generation() + 1, absl::ToUnixMicros(absl::Now()));
    label.set_last_generation(generation);
  }));
  return generation;
}

absl::Status Context::SetUnjournaled(bool unjournaled) {
  if (volume.label().unjournaled() == unjournaled) return absl::OkStatus();
  return EditLabel([&](stored::VolumeLabel& label) { label.set_unjournaled(unjournaled); });
}

void Context::TrimIfDue() {
  // Longer than the time between snapshots, so that the memory for their copies stays in the pool.
  if (absl::Now() < last_trim_ + 2 * std::min(options.snapshot_every, absl::Minutes(5))) return;
  workspace.device.Trim();
  last_trim_ = absl::Now();
}

v1::GetStatusResponse Context::Status() const {
  v1::GetStatusResponse status;
  status.set_version(STEPWELL_VERSION);
  status.set_durability(journaling() ? "journal" : "snapshot");
  status.set_simd(SimdTargetName());
  status.set_memory_limit_bytes(workspace.budget.limit());
  status.set_memory_reserved_bytes(workspace.budget.reserved());
  status.set_disk_free_bytes(volume.FreeBytes());
  status.set_storage_error(std::string(volume.health().message()));
  return status;
}

Overview Context::Survey() const {
  return {.server = Status(),
          .shard = options.shard,
          .shards = static_cast<uint32_t>(options.shards()),
          .lead = options.alone() ? "" : options.cluster.front(),
          .shared_memory_bytes = workspace.ring_share.reserved(),
          .held_bytes = workspace.device.held_bytes(),
          .disk_needed_bytes = largest_snapshot_ + kDiskMargin,
          .volume = volume.Stats()};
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
