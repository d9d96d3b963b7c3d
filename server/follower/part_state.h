#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "server/model/context.h"
#include "server/shard/shard.h"

namespace stepwell::server {

// A follower's part of a model, as a state machine: it holds one proposal at a time, and applies it
// if a decision names it.
//
// A decision is not journaled when it comes, but with the next proposal, which saves a sync in
// every step. Nothing is lost by that, because the lead repeats it until that proposal is durable.
// Not thread-safe; calls block.
class PartState {
 public:
  // The anchor's snapshot with the journal replayed, in `memory` and whatever more it needs. For a
  // model that is being created, an empty part.
  static absl::StatusOr<std::unique_ptr<PartState>> Recover(Context& context,
                                                            const peer::Anchor& anchor,
                                                            MemoryBudget::Reservation memory);

  PartState(Context& context, uint64_t model);

  // The last change that was applied.
  uint64_t ticket() const { return header_.ticket(); }
  bool Holds(uint64_t proposal) const { return held_ && held_->entry.ticket() == proposal; }
  // Whether the proposal that is held renames or removes tensors.
  bool HoldsAmendments() const { return held_ && !held_->entry.stepped().amendments().empty(); }

  // As TableSet::GiveWay, unless a proposal has been promised their memory.
  bool GiveUpCaches() { return !held_ && shard_.tables().GiveWay(); }

  bool diverged() const { return header_.diverged(); }
  Shard& shard() { return shard_; }

  // Applies the proposal that is held, if `decision` names it, and otherwise does nothing.
  absl::Status Learn(const stored::Decision& decision);

  // Forgets the proposal that is held, once a later one shows that the lead has given it up.
  void DropProposal();

  // Holds a proposal that follows `anchor`, where this part is. On success it can be applied, even
  // after a crash if the server journals.
  absl::Status Hold(stored::JournalEntry entry, std::vector<BufferRef> chunks,
                    const peer::Anchor& anchor);

  // Journals the latest decision now, if no proposal has yet.
  absl::Status JournalDecision();

  // For a record of the part as it is. Replay from there still finds a proposal that is held.
  stored::ModelHeader RecordHeader() const;

 private:
  struct Proposal {
    stored::JournalEntry entry;
    std::vector<BufferRef> chunks;
    size_t slots = 0;  // That it was prepared with, which a replay does not know.
    bool journaled = false;
  };

  absl::Status Journal(const stored::JournalEntry& entry, const std::vector<BufferRef>& chunks);

  Context& context_;
  stored::ModelHeader header_;
  Shard shard_;
  std::optional<Proposal> held_;
  std::optional<stored::Decision> unjournaled_;
};

}  // namespace stepwell::server
