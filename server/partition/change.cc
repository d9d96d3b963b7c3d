#include "server/partition/change.h"

#include <algorithm>
#include <atomic>
#include <numeric>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "proto/tensors.h"

namespace stepwell::server {
namespace {

// A log entry has passed its checksum, so it can be at odds with the model only by a fault in
// what wrote it. Even then, the server must not write out of bounds.
absl::Status Misfit() { return StateLost("a log entry does not fit the model's tensors"); }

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

absl::Status Change::Prepare(DensePartition& dense) {
  if (entry_.has_stepped()) return PrepareStep(dense);
  if (!entry_.uploaded().amended().empty()) {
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

absl::Status Change::PrepareStep(DensePartition& dense) {
  const stored::Stepped& step = entry_.stepped();
  const TensorList& tensors = *dense.tensors();
  if (!step.amendments().empty()) {
    ASSIGN_OR_RETURN(amended_, tensors.Amended(step.amendments()));
  }
  if (step.tensors().empty() && step.set().empty() && step.tables().empty()) {
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(dense_chunks_, MatchChunks(tensors, step.tensors(), chunks_));
  ASSIGN_OR_RETURN(const size_t set_chunks,
                   MatchChunks(tensors, step.set(), chunks().subspan(dense_chunks_)));
  dense_chunks_ += set_chunks;
  if (!std::ranges::includes(tensors.tables(), step.tables())) return Misfit();
  ASSIGN_OR_RETURN(adaptor_, OptimizerAdaptor::Create(step.hyperparameters(), tensors));
  dense.BeginStep(step.outcome().step(), step.tensors().size());
  return dense.PrepareStep(AsSpan(step.tensors()), *adaptor_, AsSpan(step.set()));
}

absl::Status Change::Prepare(TableSet& tables) {
  if (entry_.has_rows_written()) {
    tables.SetStep(entry_.rows_written().step());
    ASSIGN_OR_RETURN(rows_, tables.Prepare(chunks_, TableSet::Purpose::kWrite));
  }
  const stored::Stepped& step = entry_.stepped();
  if (!adaptor_ || step.between_steps()) return absl::OkStatus();
  tables.SetStep(step.outcome().step() - 1);
  ASSIGN_OR_RETURN(rows_,
                   tables.Prepare(chunks().subspan(dense_chunks_), TableSet::Purpose::kStep));
  const auto listed = [&](const auto& planned) {
    return std::ranges::binary_search(step.tables(), planned.batch.shape().table);
  };
  return std::ranges::all_of(rows_, listed) ? absl::OkStatus() : Misfit();
}

bool Change::Apply(DensePartition& dense, TableSet& tables, ComputePool& pool, uint64_t step) {
  bool finite = true;
  if (adaptor_) {
    chunks_.resize(dense_chunks_);
    finite &= dense.ApplyStep(entry_.stepped(), std::move(chunks_), *adaptor_);
    finite &= StepRows(dense, tables, pool);
  } else if (upload_) {
    for (const uint32_t index : upload_->tables()) {
      tables.Add(dense.tensors()->size() + index, (*upload_)[index]);
    }
    dense.Install(*upload_, std::move(chunks_), slots_, step);
  } else {
    tables.Write(rows_);
  }
  if (amended_) {
    dense.Amend(amended_, entry_.uploaded().amended());
    dense.ReleaseSurplus();
  }
  tables.SetStep(step);
  return finite;
}

bool Change::StepRows(const DensePartition& dense, TableSet& tables, ComputePool& pool) {
  const stored::Stepped& step = entry_.stepped();
  tables.Admit(rows_);
  uint64_t elements = 0;
  for (const auto& planned : rows_) elements += planned.batch.floats().size();
  std::atomic<bool> finite = true;
  pool.ForEach(rows_.size(), elements, [&](size_t i) {
    const uint32_t table = rows_[i].batch.shape().table;
    const auto position = std::ranges::lower_bound(step.tables(), table) - step.tables().begin();
    const auto stepper = [&](Chunk& rows, std::span<float> gradients) {
      ClipGradient(gradients, step, step.tensors_size() + static_cast<int>(position));
      return adaptor_->Step(table, dense.steps(table), rows, gradients);
    };
    if (!tables.Step(rows_[i], stepper)) finite = false;
  });
  return finite;
}

}  // namespace stepwell::server
