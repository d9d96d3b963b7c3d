#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "server/model/context.h"
#include "server/model/reading.h"
#include "server/rounds/coordinator.h"
#include "server/shard/shard.h"
#include "stepwell/stored/records.pb.h"

namespace stepwell::server {

// One step of a model, held still while it is written out.
struct Image {
  stored::Manifest manifest;
  std::unique_ptr<ChunkSource> chunks;
};

// All that a model is, as a replicated state machine with one replica: it changes only by journal
// entries, and a live commit and a replay run the very same code. That is why recovery ends on the
// same bits. Not thread-safe.
class ModelState {
 public:
  // A model with no tensors yet.
  ModelState(Context& context, stored::ModelHeader header);

  // The model's snapshot, with its journal replayed, in `memory` and whatever more it needs.
  // Blocks.
  static absl::StatusOr<std::unique_ptr<ModelState>> Recover(Context& context, uint64_t id,
                                                             MemoryBudget::Reservation memory);

  // Makes a change: prepares it, journals it if the server does that, and applies it. After a
  // failure nothing has changed in memory. `report`, if given, gets the time that each stage took.
  // Blocks.
  absl::Status Commit(const stored::JournalEntry& entry, std::vector<BufferRef> chunks = {},
                      StepReport* report = nullptr);

  // Makes a change with no journal entry, for a model whose snapshot is being read or made.
  absl::Status Install(const google::protobuf::RepeatedPtrField<v1::Tensor>& tensors,
                       ChunkSource& chunks);

  // Its `rounds` are out of date: ask the coordinator.
  const stored::ModelHeader& header() const { return header_; }
  Coordinator& coordinator() { return coordinator_; }
  const Roster& roster() const { return coordinator_.roster(); }
  Shard& shard() { return shard_; }
  const TensorList& tensors() const { return *shard_.tensors(); }

  // The optimizer state to reserve for a new parameter, in slots.
  size_t slots_per_parameter() const { return SlotsPerParameter(header_.hyperparameters()); }
  static size_t SlotsPerParameter(const v1::Hyperparameters& hyperparameters);

  // Counts from the snapshot that this object started from.
  uint64_t changes() const { return changes_; }
  uint64_t journaled_bytes() const { return journaled_bytes_; }

  Image Capture();

  // What a client lacks if it holds `held`, which is not ahead of the model.
  Reading Read(const v1::Version& held, bool with_state);

  v1::ModelStatus Status() const;

 private:
  // What Prepare works out and Apply needs.
  struct Plan {
    std::optional<OptimizerAdaptor> adaptor;
    TensorListRef upload;
  };

  absl::Status Replay(uint64_t position, const stored::JournalEntry& entry,
                      std::vector<BufferRef> chunks);
  absl::StatusOr<Plan> Prepare(const stored::JournalEntry& entry,
                               const std::vector<BufferRef>& chunks);
  void Apply(const stored::JournalEntry& entry, std::vector<BufferRef> chunks, const Plan& plan);
  void CountJournaled(const stored::JournalEntry& entry, const std::vector<BufferRef>& chunks);

  Context& context_;
  stored::ModelHeader header_;
  Coordinator coordinator_;
  Shard shard_;
  uint64_t changes_ = 0;
  uint64_t journaled_bytes_ = 0;
};

}  // namespace stepwell::server
