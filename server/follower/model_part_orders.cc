// What each of the lead's orders does to a part. peer.proto has their contracts.

#include <cstring>
#include <set>
#include <utility>

#include "absl/time/clock.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "proto/tensors.h"
#include "server/follower/model_part.h"
#include "server/shard/adoption.h"
#include "server/shard/change.h"
#include "server/shard/fold.h"
#include "server/shard/row_query.h"

namespace stepwell::server {

absl::Status ModelPart::Step(const peer::Order& order, peer::Report& vote) {
  const absl::Time start = absl::Now();
  state_->DropProposal();
  std::vector<std::unique_ptr<StagedValues>> pushes;
  std::vector<Contribution> contributions;
  for (const peer::Order::Step::Member& member : order.step().members()) {
    std::unique_ptr<StagedValues>& push = pushes.emplace_back();
    if (!member.empty()) {
      ASSIGN_OR_RETURN(push, inbox_.Take(member));
    }
    contributions.push_back(
        {push.get(), member.weight(), member.scale(), member.counts(), member.complete()});
    vote.add_digests(push ? push->Digest(*state_->shard().tensors()) : 0);
  }
  ASSIGN_OR_RETURN(FoldedRound folded, Fold(*state_->shard().tensors(), contributions,
                                            context_.workspace, order.step().unanimous()));
  pushes.clear();  // The part's own reservation covers the one gradient that is left.
  vote.mutable_sums_of_squares()->Add(folded.sums_of_squares.begin(), folded.sums_of_squares.end());

  stored::JournalEntry entry;
  entry.set_ticket(order.ticket());
  *entry.mutable_stepped() = order.step().stepped();
  entry.mutable_stepped()->mutable_tensors()->Add(folded.tensors.begin(), folded.tensors.end());
  entry.mutable_stepped()->mutable_set()->Add(folded.set.begin(), folded.set.end());
  for (BufferRef& rows : std::exchange(rows_, {})) folded.chunks.push_back(std::move(rows));
  RETURN_IF_ERROR(state_->Hold(std::move(entry), std::move(folded.chunks), order.anchor()));
  context_.Pass(Point::kPrepared);

  const absl::MutexLock lock(&overview_mu_);
  overview_.step = order.step().stepped().outcome().step();
  ++overview_.votes;
  overview_.preparing += absl::Now() - start;
  return absl::OkStatus();
}

absl::Status ModelPart::Upload(const peer::Order& order, peer::Report& report) {
  const peer::Order::Upload& upload = order.upload();
  if (upload.first_ticket() == 0) {
    state_->DropProposal();
    ASSIGN_OR_RETURN(const TensorListRef tensors, TensorList::Create(upload.tensors()));
    RETURN_IF_ERROR(state_->shard().PrepareInstall(*tensors, order.anchor().slots()));
    delivery_ = {.first_ticket = order.ticket()};
    *delivery_->entry.mutable_uploaded()->mutable_tensors() = upload.tensors();
    *delivery_->entry.mutable_uploaded()->mutable_amended() = upload.amended();
    ASSIGN_OR_RETURN(const auto ties, SurveyAdoption(state_->shard(), delivery_->entry.uploaded()));
    report.mutable_digests()->Add(ties.begin(), ties.end());
  }
  if (!delivery_) return Unavailable("it restarted in the middle of an upload");
  for (const std::string& bytes : upload.chunks()) {
    if (bytes.empty()) return InvalidArgument("an upload has an empty chunk");
    const BufferRef& chunk =
        delivery_->chunks.emplace_back(context_.workspace.device.Allocate(bytes.size()));
    std::memcpy(chunk->bytes().data(), bytes.data(), bytes.size());
  }
  if (!upload.last()) return absl::OkStatus();

  Delivery whole = std::move(*delivery_);
  delivery_.reset();
  whole.entry.set_ticket(order.ticket());
  absl::Status held = state_->Hold(std::move(whole.entry), std::move(whole.chunks), order.anchor());
  if (!held.ok()) state_->DropProposal();
  return held;
}

absl::Status ModelPart::Receive(const peer::Order::Parcel& parcel) {
  if (parcel.earlier() == 0) {
    rows_.clear();
  } else if (parcel.earlier() != parcels_) {
    return Unavailable("it has missed some of the rows");
  }
  parcels_ = parcel.earlier() + 1;
  ASSIGN_OR_RETURN(const auto batches, RowBatch::Copy(context_.workspace.device, parcel.batches()));
  for (const RowBatch& batch : batches) rows_.push_back(batch.buffer());
  return absl::OkStatus();
}

absl::Status ModelPart::WriteRows(const peer::Order& order) {
  state_->DropProposal();
  stored::JournalEntry entry;
  entry.set_ticket(order.ticket());
  *entry.mutable_rows_written() = order.write_rows();
  return state_->Hold(std::move(entry), std::exchange(rows_, {}), order.anchor());
}

absl::Status ModelPart::LookUp(const peer::Order::LookUp& order, TableSet* tables,
                               peer::Report& report) const {
  ASSIGN_OR_RETURN(const auto ids, RowBatch::Copy(context_.workspace.device, order.ids()));
  const v1::Rows::Form form = order.records() ? v1::Rows::FORM_RECORDS : v1::Rows::FORM_VALUES;
  const auto in_record = [&]() -> RowsOr {
    ASSIGN_OR_RETURN(storage::LoadedRecord record, store_.Load(order.record()));
    return LookUpInRecord(std::move(record), ids, form, context_.workspace.rows);
  };
  ASSIGN_OR_RETURN(const auto found, tables != nullptr ? tables->LookUp(ids, form) : in_record());
  for (const RowBatch& rows : found) {
    report.add_rows(rows.buffer()->bytes().data(), rows.buffer()->size());
  }
  return absl::OkStatus();
}

void ModelPart::Unload(const peer::Anchor& anchor) {
  if (!context_.journaling() && anchor.snapshot() != anchor.decision().ticket()) return;
  generation_ = 0;
  inbox_.Clear();
  delivery_.reset();
  state_.reset();
  const absl::MutexLock lock(&overview_mu_);
  overview_.memory = {};
}

void ModelPart::Capture(uint64_t ticket) {
  images_.ExpireBefore(absl::InfiniteFuture());  // The lead writes one record at a time.
  PinnedTensors pinned = state_->shard().PinWithState(Holder::kServer, /*with_rows=*/true);
  Image image{.chunks = std::move(pinned.chunks)};
  *image.manifest.mutable_tensors() = {pinned.list->all().begin(), pinned.list->all().end()};
  *image.manifest.mutable_model() = state_->RecordHeader();
  image.row_bytes = state_->shard().row_bytes();
  context_.volume.journal().Cut(id_);
  images_.Park(ticket, std::move(image));
}

absl::Status ModelPart::Restore(const peer::Order& order) {
  state_->DropProposal();
  // The lead gave that one up, and no prune reaches its record until there has been a step.
  if (last_restore_ > state_->ticket()) RETURN_IF_ERROR(store_.Remove(last_restore_));
  last_restore_ = order.ticket();
  ASSIGN_OR_RETURN(storage::LoadedRecord record, store_.Load(order.restore().record()));
  ASSIGN_OR_RETURN(const TensorListRef tensors, TensorList::Create(record.manifest.tensors()));
  stored::ModelHeader& header = *record.manifest.mutable_model();
  RETURN_IF_ERROR(
      state_->shard().ReserveAtLeast(Shard::Footprint(*tensors, header.promised_slots())));
  header.set_ticket(order.ticket());
  header.set_journal_position(state_->RecordHeader().journal_position());
  context_.volume.journal().Cut(id_);
  return store_.Save(record.manifest, *record.chunks);
}

absl::Status ModelPart::Save(const peer::Order::Save& save) {
  ASSIGN_OR_RETURN(const Image image, images_.Collect(save.capture()));
  if (save.checkpoint()) {
    uint64_t bytes = image.row_bytes;
    for (const v1::Tensor& tensor : image.manifest.tensors()) bytes += ByteCount(tensor);
    RETURN_IF_ERROR(context_.CheckDiskRoom(bytes, "a checkpoint"));
  }
  return store_.Save(image.manifest, *image.chunks);
}

absl::Status ModelPart::Open(const peer::Order& order) {
  ASSIGN_OR_RETURN(storage::LoadedRecord record, store_.Load(order.open().record()));
  ASSIGN_OR_RETURN(PinnedTensors pinned,
                   PinRecord(record.manifest, std::move(record.chunks),
                             order.open().optimizer_state(), order.open().rows()));
  readings_.Park(order.ticket(), std::move(pinned));
  return absl::OkStatus();
}

absl::Status ModelPart::Prune(const peer::Order& order) {
  const peer::Anchor& anchor = order.anchor();
  {
    const absl::MutexLock lock(&mu_);
    if (generation_ == anchor.generation()) inbox_.Prune(order.prune());
    snapshot_ = std::max<uint64_t>(snapshot_, anchor.snapshot());
  }
  // A record that the lead has made since it sent this cannot be from before that decision.
  const auto& checkpoints = order.prune().checkpoints();
  return store_.Prune(anchor.snapshot(), std::set(checkpoints.begin(), checkpoints.end()),
                      anchor.decision().ticket());
}

}  // namespace stepwell::server
