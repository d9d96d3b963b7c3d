#include "server/model/context.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"

namespace stepwell::server {
namespace {

constexpr uint64_t kDiskMargin = uint64_t{32} << 20;

}  // namespace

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

absl::Status Context::CheckDiskRoom(uint64_t bytes, const char* purpose) const {
  const uint64_t free = volume.FreeBytes();
  if (free >= bytes + kDiskMargin) return absl::OkStatus();
  return ResourceExhausted("the server's disk has ", FormatBytes(free), " free, and needs ",
                           FormatBytes(bytes + kDiskMargin), " for ", purpose,
                           "; delete checkpoints or models, or enlarge the volume");
}

}  // namespace stepwell::server
