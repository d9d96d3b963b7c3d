#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/model/model_store.h"
#include "server/model/reading.h"
#include "server/model/remote_parts.h"
#include "server/rounds/coordinator.h"
#include "server/shard/change.h"
#include "server/shard/row_query.h"
#include "server/shard/staged_values.h"

namespace stepwell::server {

// All that a model is on its lead, as a state machine: it changes only by journal entries, and a
// live commit and a replay run the very same code. That is why recovery ends on the same bits.
// Not thread-safe.
class ModelState {
 public:
  // What a read covers, and how long it has to last.
  enum class Extent : uint8_t {
    kValues,
    kWithState,
    kWithRows,  // And state.
    // Values, for a worker that the next round must wait for. The followers need not pin them.
    kWhileStill,
  };

  // A model with no tensors yet. Nothing is journaled until it has a snapshot.
  ModelState(Cluster& cluster, stored::ModelHeader header);

  // The model's snapshot, with its journal replayed, in `memory` and whatever more it needs.
  // Blocks.
  static absl::StatusOr<std::unique_ptr<ModelState>> Recover(Cluster& cluster, uint64_t id,
                                                             MemoryBudget::Reservation memory);

  // Makes a change: prepares it, journals it if the server does that, and applies it. If the
  // followers have voted for it, the entry has their ticket, and they apply it too. After a failure
  // nothing has changed in memory. `report`, if given, gets the time that each stage took. Blocks.
  absl::Status Commit(const stored::JournalEntry& entry, std::vector<BufferRef> chunks = {},
                      StepReport* report = nullptr);

  // Starts a new generation, for a state that was recovered without its latest steps. Blocks.
  absl::Status CommitRollback();

  // Comes before the Commit of a step, with its chunks. In a cluster it journals them. Blocks.
  absl::Status JournalFolded(const std::vector<BufferRef>& chunks);

  // Places the `selected` tensors of an upload on the shards, and reserves this one's memory.
  absl::StatusOr<TensorListRef> ReserveUpload(const TensorList& upload,
                                              std::span<const uint32_t> selected);
  // Adds them to the model, on every shard. Blocks.
  absl::Status CommitUpload(StagedValues& values, std::span<const uint32_t> selected);

  // Writes the rows, in commits of about that many bytes. Blocks.
  absl::Status CommitRows(StagedRows& rows, uint64_t bytes_at_once);

  // Its `rounds` and `ticket` are out of date: ask CurrentHeader.
  const stored::ModelHeader& header() const { return header_; }
  stored::ModelHeader CurrentHeader() const;
  Coordinator& coordinator() { return coordinator_; }
  const Roster& roster() const { return coordinator_.roster(); }
  Shard& shard() { return shard_; }
  RemoteParts& remote() { return remote_; }
  const TensorList& tensors() const { return *shard_.tensors(); }

  // The optimizer state to reserve for a new parameter, in slots.
  static size_t SlotsPerParameter(const v1::Hyperparameters& hyperparameters);

  // Counts from the snapshot that this object started from.
  uint64_t changes() const { return changes_; }
  uint64_t journaled_bytes() const { return journaled_bytes_; }
  // A snapshot frees the blobs that are no longer needed, so a new one counts as journaled.
  void CountBlob(uint64_t bytes) { journaled_bytes_ += bytes; }

  // Holds this step still on every shard. Blocks.
  absl::StatusOr<Image> Capture();
  // Says that an image with this header has become the snapshot.
  void NoteSnapshot(const stored::ModelHeader& saved);

  // What a client lacks if it holds `held`, which is not ahead of the model, but for the tensors in
  // `resend`. Blocks.
  absl::StatusOr<Reading> Read(const v1::Version& held, Extent extent,
                               std::span<const uint32_t> resend = {});
  // Lists the model's attachments that such a client lacks, but for those in `resend`.
  void ListAttachments(const v1::Version& held, const std::set<std::string>& resend,
                       v1::Update::Header& header) const;
  v1::Version version() const;

  absl::StatusOr<Reading> LookUp(const RowQuery& query, bool records);

  v1::ModelStatus Status() const;

 private:
  static bool FollowsFolded(const stored::JournalEntry& entry) {
    return entry.has_stepped() && entry.ticket() != 0;
  }

  absl::Status Replay(uint64_t position, const stored::JournalEntry& entry,
                      std::vector<BufferRef> chunks);
  void Apply(const stored::JournalEntry& entry, std::vector<BufferRef> chunks, Change& change);
  absl::Status Journal(const stored::JournalEntry& entry, std::span<const BufferRef> chunks);
  void CountJournaled(const stored::JournalEntry& entry, std::span<const BufferRef> chunks);
  void ApplyToHeader(const stored::Stepped& stepped);
  // Forgets the attachments whose names tensors have taken.
  void DropDisplacedAttachments();
  // Whether the client's list of tensors is the start of the model's.
  bool IsCurrent(const v1::Version& held) const;
  std::vector<v1::TableStatus> TableStatuses() const;
  // Of values and tables. Empty on a server that is alone.
  std::vector<uint64_t> BytesByShard() const;
  void MarkDiverged();
  void Measure();
  absl::Status PinRemote(peer::Claim& claim);

  Cluster& cluster_;
  Context& context_;
  stored::ModelHeader header_;
  Coordinator coordinator_;
  Shard shard_;
  size_t slots_;
  RemoteParts remote_;
  std::vector<uint64_t> shard_bytes_;
  bool recorded_ = false;
  uint64_t changes_ = 0;
  uint64_t journaled_bytes_ = 0;
};

}  // namespace stepwell::server
