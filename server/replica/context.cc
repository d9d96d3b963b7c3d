#include "server/replica/context.h"

#include <algorithm>

#include "server/replica/warm_replicas.h"
#include "tensor/simd.h"

namespace stepwell::server {

Context::Context(storage::Volume& volume, const ModelOptions& options, Observer& observer)
    : options(options),
      volume(volume),
      observer(observer),
      workspace(options.tensor_memory, options.threads, options.scratch_dir,
                options.memory_observer),
      disk(volume),
      scheduler(options.manual),
      warm(std::make_unique<WarmReplicas>(scheduler)) {
  TrimPooledMemory();
}

Context::~Context() = default;

void Context::TrimPooledMemory() {
  workspace.device.Trim();
  // Longer than the time between snapshots, so that the memory for their copies stays in the pool.
  trim_.RingWithin(2 *
                   std::clamp(options.snapshot_every, absl::Milliseconds(25), absl::Minutes(5)));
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
  status.set_copies(1);
  if (options.copies != nullptr) {
    *status.mutable_replication() = options.copies->Status();
    status.set_copies(CopiesInSync(status.replication()));
  }
  if (options.describe_backups) options.describe_backups(status);
  return status;
}

Overview Context::Survey() const {
  return {.server = Status(),
          .shard = options.shard,
          .shards = static_cast<uint32_t>(options.shards()),
          .lead = options.alone() ? "" : options.AddressOf(0),
          .shared_memory_bytes = workspace.ring_share.reserved(),
          .held_bytes = workspace.device.held_bytes(),
          .delta_encodings = workspace.delta_bases.encodings(),
          .disk_needed_bytes = disk.kept_free(),
          .volume = volume.Stats()};
}

}  // namespace stepwell::server
