#include "server/follower/part_state.h"

#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "server/follower/part_store.h"
#include "server/shard/change.h"

namespace stepwell::server {

PartState::PartState(Context& context, uint64_t model)
    : context_(context),
      shard_(context.workspace, context.options.pin_lease, absl::StrCat("model #", model)) {
  header_.set_id(model);
}

absl::StatusOr<std::unique_ptr<PartState>> PartState::Recover(Context& context,
                                                              const peer::Anchor& anchor,
                                                              MemoryBudget::Reservation memory) {
  auto state = std::make_unique<PartState>(context, anchor.model());
  if (anchor.snapshot() == 0) return state;

  ASSIGN_OR_RETURN(const storage::LoadedRecord snapshot,
                   PartStore(context, anchor.model()).Load(anchor.snapshot()));
  state->header_ = snapshot.manifest.model();
  state->shard_.AdoptReservation(std::move(memory));
  RETURN_IF_ERROR(InstallRecord(state->shard_, snapshot.manifest, *snapshot.chunks));

  const auto replay = [&](uint64_t position, const stored::JournalEntry& entry,
                          storage::Journal::Load load) {
    state->header_.set_journal_position(position);
    RETURN_IF_ERROR(state->Learn(entry.previous()));
    state->held_.reset();
    state->unjournaled_.reset();
    ASSIGN_OR_RETURN(std::vector<BufferRef> chunks, load());
    // A proposal is good only on the state that it was made for.
    if (entry.ticket() != 0 && entry.previous().ticket() == state->ticket()) {
      state->held_ = {.entry = entry, .chunks = std::move(chunks), .journaled = true};
    }
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(context.volume.journal().Replay(anchor.model(), state->header_.journal_position(),
                                                  context.workspace.device, replay));
  state->shard_.ReleaseSurplus();
  return state;
}

absl::Status PartState::Learn(const stored::Decision& decision) {
  if (!held_ || !Holds(decision.ticket())) return absl::OkStatus();
  stored::JournalEntry& entry = held_->entry;
  if (entry.has_stepped()) {
    stored::Stepped& step = *entry.mutable_stepped();
    if (!decision.clip_scales().empty() &&
        decision.clip_scales_size() != step.tensors_size() + step.tables_size()) {
      return StateLost("a decision does not fit the step that it names");
    }
    *step.mutable_clip_scales() = decision.clip_scales();
  }
  // Again, for a reader may have pinned some chunks since the vote. The memory is still reserved.
  ASSIGN_OR_RETURN(Change change, Change::Prepare(shard_, entry, held_->chunks, held_->slots));
  if (entry.has_stepped()) header_.mutable_rounds()->set_step(entry.stepped().outcome().step());
  if (entry.has_rows_written()) header_.mutable_rounds()->set_step(entry.rows_written().step());
  if (!change.Apply(std::move(held_->chunks), header_.rounds().step())) header_.set_diverged(true);
  header_.set_ticket(decision.ticket());
  if (held_->journaled) unjournaled_ = decision;
  held_.reset();
  return absl::OkStatus();
}

void PartState::DropProposal() {
  held_.reset();
  shard_.ReleaseSurplus();
}

absl::Status PartState::Hold(stored::JournalEntry entry, std::vector<BufferRef> chunks,
                             const peer::Anchor& anchor) {
  *entry.mutable_previous() = anchor.decision();
  RETURN_IF_ERROR(Change::Prepare(shard_, entry, chunks, anchor.slots()).status());
  const bool journaled = context_.journaling() && anchor.snapshot() != 0;
  if (journaled) {
    uint64_t bytes = 0;
    for (const BufferRef& chunk : chunks) bytes += chunk->size();
    RETURN_IF_ERROR(context_.CheckDiskRoom(bytes, "this step"));
    RETURN_IF_ERROR(Journal(entry, chunks));
  }
  held_ = {.entry = std::move(entry),
           .chunks = std::move(chunks),
           .slots = anchor.slots(),
           .journaled = journaled};
  return absl::OkStatus();
}

absl::Status PartState::JournalDecision() {
  if (!unjournaled_ || held_) return absl::OkStatus();
  stored::JournalEntry entry;
  *entry.mutable_previous() = *unjournaled_;
  return Journal(entry, {});
}

absl::Status PartState::Journal(const stored::JournalEntry& entry,
                                const std::vector<BufferRef>& chunks) {
  const uint64_t position = header_.journal_position() + 1;
  RETURN_IF_ERROR(context_.volume.journal().Append(header_.id(), position, entry, chunks));
  header_.set_journal_position(position);
  unjournaled_.reset();
  return absl::OkStatus();
}

stored::ModelHeader PartState::RecordHeader() const {
  stored::ModelHeader header = header_;
  header.set_promised_slots(shard_.PromisedSlots());
  if (held_ && held_->journaled) header.set_journal_position(header.journal_position() - 1);
  return header;
}

}  // namespace stepwell::server
