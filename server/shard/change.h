#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "server/shard/shard.h"
#include "stepwell/stored/records.pb.h"

namespace stepwell::server {

// What a journal entry does to a shard's tensors, in the two halves that a commit comes between.
// The same code serves a live change and a replay, on a lead and on a follower.
class Change {
 public:
  // Does all that can fail. New parameters are promised `slots` slots of optimizer state. `shard`
  // and `entry` must outlive the change.
  static absl::StatusOr<Change> Prepare(Shard& shard, const stored::JournalEntry& entry,
                                        const std::vector<BufferRef>& chunks, size_t slots);

  // Before anything else touches the shard. The model is at `step`. Returns false if a new value is
  // not finite.
  [[nodiscard]] bool Apply(std::vector<BufferRef> chunks, uint64_t step);

 private:
  Change(Shard& shard, const stored::JournalEntry& entry, size_t slots)
      : shard_(&shard), entry_(&entry), slots_(slots) {}

  absl::Status PrepareStep(std::span<const BufferRef> chunks);

  Shard* shard_;
  const stored::JournalEntry* entry_;
  size_t slots_;
  std::optional<OptimizerAdaptor> adaptor_;
  size_t tensor_chunks_ = 0;  // The rest are rows.
  TableSet::Plan rows_;
  TensorListRef upload_;
  TensorListRef amended_;
};

// Gives an empty shard the tensors and rows of a record.
absl::Status InstallRecord(Shard& shard, const stored::Manifest& manifest, ChunkSource& chunks);

// A record as a reader is sent it.
absl::StatusOr<PinnedTensors> PinRecord(const stored::Manifest& manifest,
                                        std::unique_ptr<ChunkSource> chunks, bool with_state,
                                        bool with_rows);

}  // namespace stepwell::server
