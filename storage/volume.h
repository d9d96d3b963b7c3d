#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "stepwell/stored/records.pb.h"
#include "storage/journal.h"
#include "storage/recorder.h"
#include "storage/row_store.h"
#include "storage/volume_stats.h"

namespace stepwell::storage {

// Goes up with any change to what is stored, or to the arithmetic that replays a journal.
inline constexpr uint32_t kFormatVersion = 2;

// Everything that one server stores. Thread-safe.
class Volume {
 public:
  virtual ~Volume() = default;

  virtual Recorder& recorder() = 0;
  virtual Journal& journal() = 0;

  // An empty store, which must not outlive the volume. All the stores together keep to
  // `memory_bytes`, which is the same in every call. Blocks.
  virtual absl::StatusOr<std::unique_ptr<RowStore>> NewRowStore(uint64_t memory_bytes) = 0;

  // The label as last saved. A new volume has a random id and the current format version.
  virtual stored::VolumeLabel label() const = 0;
  // Replaces the label durably. Blocks.
  virtual absl::Status SaveLabel(const stored::VolumeLabel& label) = 0;

  // The room left on the disk. Cheap enough to ask at every step.
  virtual uint64_t FreeBytes() const = 0;

  // For monitoring. Does not wait for a write.
  virtual VolumeStats Stats() const { return {}; }

  // Not OK once a write has failed in a way that leaves its outcome in doubt. From then on reads
  // work and writes fail with Unavailable, until the volume is reopened. Does not block.
  virtual absl::Status health() const = 0;
};

}  // namespace stepwell::storage
