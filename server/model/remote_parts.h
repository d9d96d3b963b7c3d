#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/model/cluster.h"
#include "server/tables/row_batch.h"

namespace stepwell::server {

// The parts of one model that the followers hold, as its lead directs them.
//
// A change is proposed, and once every follower holds it durably, the lead commits it in its own
// journal and calls Decide. A proposal that is not decided is dropped by the next. Every order
// carries the latest decision, so a follower that missed it catches up before it obeys, and none
// can vote on a change without having stored the one before. So one decision is all there is to
// keep.
//
// Calls that give orders block, and succeed at once on a server that is alone. Not thread-safe.
class RemoteParts {
 public:
  // Chunk number `chunk` of the whole tensor at `position` in an upload.
  using TakeChunk = absl::FunctionRef<absl::StatusOr<BufferRef>(size_t position, size_t chunk)>;

  RemoteParts(Cluster& cluster, const stored::ModelHeader& header, size_t slots);

  bool empty() const { return cluster_.followers() == 0; }
  absl::Status Verdict() { return cluster_.Verdict(); }
  const peer::Anchor& anchor() const { return anchor_; }
  uint64_t ticket() const { return anchor_.decision().ticket(); }

  // These follow what the lead has committed.
  void Decide(const stored::JournalEntry& entry);
  void SetGeneration(uint64_t generation) { anchor_.set_generation(generation); }
  void SetSnapshot(uint64_t record);
  void SetSlots(size_t slots) { anchor_.set_slots(slots); }

  // Whether every follower is at the anchor, as far as the lead knows.
  bool settled() const { return settled_ && starts_ == cluster_.starts(); }
  // Whether one has lost steps that were not journaled, so that the model must be rolled back.
  bool lost_steps() const { return lost_steps_; }
  // The latest StateLost, until an order succeeds.
  const absl::Status& loss() const { return loss_; }
  // Whether a snapshot needs anything of the followers: a new record, or the freeing of proposals.
  bool unsaved() const { return ticket() != anchor_.snapshot() || proposed_; }
  bool diverged() const { return diverged_; }
  // What each follower last said of its tables.
  const std::vector<std::vector<v1::TableStatus>>& tables() const { return tables_; }
  // The memory that they last said they hold, between them.
  uint64_t memory_bytes() const { return memory_bytes_; }

  // Gives every follower `order`, at the anchor. `meanwhile` is run once, whatever happens.
  absl::StatusOr<Cluster::Reports> Give(
      const peer::Order& order, absl::FunctionRef<void()> meanwhile = [] {});

  // As above, with its share of the rows. Those of shard 0 are not sent.
  absl::StatusOr<Cluster::Reports> GiveWithRows(
      const peer::Order& order, const std::vector<std::vector<RowBatch>>& by_shard,
      absl::FunctionRef<void()> meanwhile = [] {});

  // Brings every follower to the anchor.
  absl::Status Settle(absl::FunctionRef<void()> meanwhile = [] {});

  // The reports have the ticket to commit them under.
  absl::StatusOr<Cluster::Reports> ProposeAmendments(const stored::Uploaded& uploaded);

  // Proposes `tensors`, which have been placed, and returns the ticket to commit them under.
  absl::StatusOr<uint64_t> ProposeUpload(std::span<const v1::Tensor> tensors, TakeChunk take);

  // As Give, with an order for each.
  absl::StatusOr<Cluster::Reports> GiveEach(std::vector<peer::Order> orders,
                                            absl::FunctionRef<void()> meanwhile);

 private:
  Cluster& cluster_;
  peer::Anchor anchor_;
  bool settled_ = false;
  uint64_t starts_ = 0;
  bool proposed_ = false;  // Into their journals, since the last capture.
  bool lost_steps_ = false;
  absl::Status loss_;
  bool diverged_ = false;
  std::vector<std::vector<v1::TableStatus>> tables_;
  uint64_t memory_bytes_ = 0;
};

}  // namespace stepwell::server
