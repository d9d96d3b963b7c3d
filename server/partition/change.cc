#include "server/partition/change.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "proto/tensors.h"
#include "server/partition/fold_rows.h"
#include "server/partition/sparse_chunk.h"

namespace stepwell::server {
namespace {

// A log entry has passed its checksum, so it can be at odds with the model only by a fault in
// what wrote it. Even then, the server must not write out of bounds.
absl::Status Misfit() { return StateLost("a log entry does not fit the model's tensors"); }

// How many of `chunks`, from the first, are those of the tensors at `indices`. Only `gradients` may
// be sparse.
template <typename Indices>
absl::StatusOr<size_t> MatchChunks(const TensorList& list, const Indices& indices,
                                   std::span<const BufferRef> chunks, bool gradients = false) {
  size_t next = 0;
  for (const uint32_t index : indices) {
    if (index >= list.size()) return Misfit();
    const size_t width = ElementBytes(FromProto(list[index].dtype()));
    for (size_t chunk = 0; chunk < ChunkCount(list.elements(index)); ++chunk, ++next) {
      if (next == chunks.size()) return Misfit();
      const size_t elements = ChunkElements(list.elements(index), chunk);
      if (chunks[next]->size() == elements * width) continue;
      const bool may_be_sparse = gradients && list[index].role() == v1::ROLE_PARAMETER;
      if (!may_be_sparse || !IsSoundSparse(*chunks[next], elements)) return Misfit();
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

absl::Status Change::Prepare(DensePartition& dense, Workspace& workspace) {
  tensors_ = dense.tensors();
  if (entry_.has_stepped()) return PrepareStep(dense, workspace);
  if (entry_.has_published()) {
    ASSIGN_OR_RETURN(version_, MakeVersion(entry_.published(), chunks_, dense, workspace));
  } else if (!entry_.rows_written().changes().empty()) {
    ASSIGN_OR_RETURN(amended_, tensors_->Amended(entry_.rows_written().changes()));
  } else if (!entry_.uploaded().amended().empty()) {
    ASSIGN_OR_RETURN(amended_, dense.tensors()->Amended(entry_.uploaded().amended()));
  } else if (entry_.has_uploaded()) {
    ASSIGN_OR_RETURN(upload_, TensorList::Create(entry_.uploaded().tensors()));
    ASSIGN_OR_RETURN(dense_chunks_, MatchChunks(*upload_, Positions(upload_->size()), chunks_));
    if (dense_chunks_ != chunks_.size()) return Misfit();
    RETURN_IF_ERROR(dense.ReserveDisk(*upload_, chunks_));
    return dense.PrepareInstall(*upload_, slots_);
  }
  return absl::OkStatus();
}

absl::Status Change::PrepareStep(DensePartition& dense, Workspace& workspace) {
  const stored::Stepped& step = entry_.stepped();
  const TensorList& tensors = *dense.tensors();
  if (!step.amendments().empty()) {
    ASSIGN_OR_RETURN(amended_, tensors.Amended(step.amendments()));
  }
  if (step.tensors().empty() && step.set().empty() && step.tables().empty()) {
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(dense_chunks_,
                   MatchChunks(tensors, step.tensors(), chunks_, /*gradients=*/true));
  ASSIGN_OR_RETURN(const size_t set_chunks,
                   MatchChunks(tensors, step.set(), chunks().subspan(dense_chunks_)));
  dense_chunks_ += set_chunks;
  // The model has memory reserved for one gradient, which is the size of its values. A step that
  // also sets values may hold more. The excess is overhead, which is never refused, because a
  // replay must not fail under the limit that the run had. On the lead, the pushes count the same
  // bytes until the step ends, which errs on the safe side.
  if (set_chunks > 0) {
    const uint64_t held = SizeOfChunks(chunks().first(dense_chunks_));
    set_values_.emplace(workspace.budget, held - std::min(held, dense.value_bytes()));
  }
  if (!std::ranges::includes(tensors.tables(), step.tables())) return Misfit();
  ASSIGN_OR_RETURN(adaptor_, OptimizerAdaptor::Create(step.hyperparameters(), tensors));
  dense.BeginStep(step.outcome().step(), step.tensors().size());
  return dense.PrepareStep(AsSpan(step.tensors()), *adaptor_, AsSpan(step.set()));
}

absl::Status Change::ReadRows(Workspace& workspace) {
  if (!rows_.empty()) return absl::OkStatus();
  const std::span<const BufferRef> batches = chunks().subspan(dense_chunks_);
  if (const auto& shares = entry_.stepped().row_shares(); !shares.empty()) {
    ASSIGN_OR_RETURN(
        FoldedRows folded,
        FoldRows(*tensors_, batches, std::span(shares.data(), shares.size()), workspace));
    rows_ = std::move(folded.batches);
    rows_memory_ = std::move(folded.memory);
    return absl::OkStatus();
  }
  for (const BufferRef& buffer : batches) {
    ASSIGN_OR_RETURN(RowBatch batch, RowBatch::Parse(buffer));
    rows_.push_back(std::move(batch));
  }
  return absl::OkStatus();
}

absl::Status Change::PrepareAlterations(TableSet& tables) const {
  std::vector<TableSet::Alteration> alterations;
  std::set<uint32_t> seen;
  for (const v1::TableChange& change : entry_.rows_written().changes()) {
    const uint32_t index = tensors_->Find(change.table()).value_or(0);
    if (!seen.insert(index).second) return Misfit();
    alterations.push_back(
        {index, change.drop() ? nullptr : &(*amended_)[index], change.has_device()});
  }
  return tables.PrepareAlterations(alterations, entry_.rows_written().step());
}

absl::Status Change::Prepare(TableSet& tables, Workspace& workspace) {
  if (const stored::RowsWritten& write = entry_.rows_written(); entry_.has_rows_written()) {
    if (amended_) return PrepareAlterations(tables);
    RETURN_IF_ERROR(ReadRows(workspace));
    return tables.PrepareWrite(rows_, write.step(), write.initial());
  }
  const stored::Stepped& step = entry_.stepped();
  if (!entry_.has_stepped() || step.between_steps()) return absl::OkStatus();
  if (adaptor_) RETURN_IF_ERROR(ReadRows(workspace));
  const auto listed = [&](const RowBatch& batch) {
    return std::ranges::binary_search(step.tables(), batch.shape().table);
  };
  if (!std::ranges::all_of(rows_, listed) || step.outcome().step() == 0) return Misfit();
  return tables.PrepareStep(rows_, step.outcome().step() - 1);
}

bool Change::Apply(DensePartition& dense, TableSet& tables, const Cutoffs& cutoffs, uint64_t step) {
  const stored::Stepped& stepped = entry_.stepped();
  bool finite = true;
  if (adaptor_) {
    chunks_.resize(dense_chunks_);
    finite &= dense.ApplyStep(stepped, std::move(chunks_), *adaptor_);
  } else if (version_) {
    chunks_.clear();
    dense.Replace(version_->list, std::move(version_->values), step);
  } else if (upload_) {
    for (const uint32_t index : upload_->tables()) {
      tables.Add(dense.tensors()->size() + index, (*upload_)[index], step,
                 entry_.uploaded().earliest_since());
    }
    dense.Install(*upload_, std::move(chunks_), slots_, step);
  }
  const auto step_rows = [&](uint32_t table, Chunk& rows, std::span<const float> gradients) {
    const auto place = std::ranges::lower_bound(stepped.tables(), table) - stepped.tables().begin();
    thread_local std::vector<float> scratch;
    gradients =
        Clipped(gradients, stepped, stepped.tensors_size() + static_cast<int>(place), scratch);
    return adaptor_.value().Step(table, dense.steps(table), rows, gradients);
  };
  finite &= tables.Apply(step_rows, cutoffs);
  if (amended_) {
    dense.Amend(amended_, entry_.uploaded().amended());
    dense.ReleaseSurplus();
  }
  return finite;
}

}  // namespace stepwell::server
