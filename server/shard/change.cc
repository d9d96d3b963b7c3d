#include "server/shard/change.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "proto/tensors.h"

namespace stepwell::server {
namespace {

// A journal entry has passed its checksum, so it can be at odds with the model only by a fault in
// what wrote it. Even then, the server must not write out of bounds.
absl::Status Misfit() { return StateLost("a journal entry does not fit the model's tensors"); }

// How many of `chunks`, from the first, are those of the tensors at `indices`.
template <typename Indices>
absl::StatusOr<size_t> MatchChunks(const TensorList& list, const Indices& indices,
                                   std::span<const BufferRef> chunks) {
  size_t next = 0;
  for (const uint32_t index : indices) {
    if (index >= list.size()) return Misfit();
    const size_t width = ElementBytes(FromProto(list[index].dtype()));
    for (size_t chunk = 0; chunk < ChunkCount(list.elements(index)); ++chunk, ++next) {
      if (next == chunks.size()) return Misfit();
      if (chunks[next]->size() != ChunkElements(list.elements(index), chunk) * width)
        return Misfit();
    }
  }
  return next;
}

std::vector<uint32_t> Positions(size_t count) {
  std::vector<uint32_t> positions(count);
  std::iota(positions.begin(), positions.end(), 0);
  return positions;
}

}  // namespace

absl::StatusOr<Change> Change::Prepare(Shard& shard, const stored::JournalEntry& entry,
                                       const std::vector<BufferRef>& chunks, size_t slots) {
  Change change(shard, entry, slots);
  if (entry.has_stepped()) {
    RETURN_IF_ERROR(change.PrepareStep(chunks));
  } else if (entry.has_rows_written()) {
    shard.tables().SetStep(entry.rows_written().step());
    ASSIGN_OR_RETURN(change.rows_, shard.tables().Prepare(chunks, TableSet::Purpose::kWrite));
  } else if (!entry.uploaded().amended().empty()) {
    ASSIGN_OR_RETURN(change.amended_, shard.tensors()->Amended(entry.uploaded().amended()));
  } else if (entry.has_uploaded()) {
    ASSIGN_OR_RETURN(change.upload_, TensorList::Create(entry.uploaded().tensors()));
    ASSIGN_OR_RETURN(const size_t matched,
                     MatchChunks(*change.upload_, Positions(change.upload_->size()), chunks));
    if (matched != chunks.size()) return Misfit();
    RETURN_IF_ERROR(shard.PrepareInstall(*change.upload_, slots));
  } else if (entry.kind_case() == stored::JournalEntry::KIND_NOT_SET) {
    return StateLost("a journal entry is of a kind that this release does not know");
  }
  return change;
}

absl::Status Change::PrepareStep(std::span<const BufferRef> chunks) {
  const stored::Stepped& step = entry_->stepped();
  const TensorList& tensors = *shard_->tensors();
  if (!step.amendments().empty()) {
    ASSIGN_OR_RETURN(amended_, tensors.Amended(step.amendments()));
  }
  if (step.tensors().empty() && step.set().empty() && step.tables().empty()) {
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(tensor_chunks_, MatchChunks(tensors, step.tensors(), chunks));
  ASSIGN_OR_RETURN(const size_t set_chunks,
                   MatchChunks(tensors, step.set(), chunks.subspan(tensor_chunks_)));
  tensor_chunks_ += set_chunks;
  if (!std::ranges::includes(tensors.tables(), step.tables())) return Misfit();
  const v1::Hyperparameters& options = step.hyperparameters();
  ASSIGN_OR_RETURN(adaptor_, step.keeps_ftrl_values()
                                 ? OptimizerAdaptor::Create(options, tensors)
                                 : OptimizerAdaptor::Create(WithFormat1Rules(options), tensors));
  shard_->BeginStep(step.outcome().step(), step.tensors().size());
  RETURN_IF_ERROR(shard_->PrepareStep(AsSpan(step.tensors()), *adaptor_, AsSpan(step.set())));
  if (step.between_steps()) return absl::OkStatus();

  TableSet& tables = shard_->tables();
  tables.SetStep(step.outcome().step() - 1);
  ASSIGN_OR_RETURN(rows_, tables.Prepare(chunks.subspan(tensor_chunks_), TableSet::Purpose::kStep));
  const auto listed = [&](const Table::Held& held) {
    return std::ranges::binary_search(step.tables(), held.batch.shape().table);
  };
  return std::ranges::all_of(rows_, listed) ? absl::OkStatus() : Misfit();
}

bool Change::Apply(std::vector<BufferRef> chunks, uint64_t step) {
  bool finite = true;
  if (adaptor_) {
    chunks.resize(tensor_chunks_);
    finite &= shard_->ApplyStep(entry_->stepped(), std::move(chunks), *adaptor_);
    finite &= shard_->ApplyRows(entry_->stepped(), rows_, *adaptor_);
  } else if (upload_) {
    shard_->Install(*upload_, std::move(chunks), slots_, step);
  } else {
    shard_->tables().Write(rows_);
  }
  if (amended_) shard_->Amend(amended_, entry_->uploaded().amended());
  shard_->tables().SetStep(step);
  return finite;
}

absl::Status InstallRecord(Shard& shard, const stored::Manifest& manifest, ChunkSource& chunks) {
  ASSIGN_OR_RETURN(const TensorListRef list, TensorList::Create(manifest.tensors()));
  const size_t slots = manifest.model().promised_slots();
  RETURN_IF_ERROR(shard.PrepareInstall(*list, slots));
  std::vector<BufferRef> values;
  for (size_t index = 0; index < list->size(); ++index) {
    while (values.size() < list->first_chunk(index + 1)) {
      ASSIGN_OR_RETURN(BufferRef chunk, chunks.Next());
      values.push_back(shard.ToHome((*list)[index], std::move(chunk)));
    }
  }
  const uint64_t step = manifest.model().rounds().step();
  shard.Install(*list, std::move(values), slots, step);
  shard.tables().SetStep(step);
  while (true) {
    ASSIGN_OR_RETURN(BufferRef rows, chunks.NextRows());
    if (!rows) return absl::OkStatus();
    ASSIGN_OR_RETURN(const RowBatch batch, RowBatch::Parse(std::move(rows)));
    RETURN_IF_ERROR(shard.tables().Load(batch));
  }
}

absl::StatusOr<PinnedTensors> PinRecord(const stored::Manifest& manifest,
                                        std::unique_ptr<ChunkSource> chunks, bool with_state,
                                        bool with_rows) {
  std::vector<v1::Tensor> specs;
  for (const v1::Tensor& spec : manifest.tensors()) {
    if (with_state || with_rows || spec.role() != v1::ROLE_STATE) specs.push_back(spec);
  }
  PinnedTensors pinned{
      .included = Positions(specs.size()), .chunks = std::move(chunks), .with_rows = with_rows};
  ASSIGN_OR_RETURN(pinned.list, TensorList::Create(std::move(specs)));
  return pinned;
}

}  // namespace stepwell::server
