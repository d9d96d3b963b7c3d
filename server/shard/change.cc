#include "server/shard/change.h"

#include <numeric>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "proto/tensors.h"

namespace stepwell::server {
namespace {

// A journal entry has passed its checksum, so this fails only on a fault in what wrote it. Even
// then, the server must not write out of bounds.
template <typename Indices>
absl::Status CheckChunks(const TensorList& list, const Indices& indices,
                         const std::vector<BufferRef>& chunks) {
  const auto mismatch = [] {
    return StateLost("a journal entry does not fit the model's tensors");
  };
  auto next = chunks.begin();
  for (const uint32_t index : indices) {
    if (index >= list.size()) return mismatch();
    const size_t width = ElementBytes(FromProto(list[index].dtype()));
    for (size_t chunk = 0; chunk < ChunkCount(list.elements(index)); ++chunk, ++next) {
      if (next == chunks.end()) return mismatch();
      if ((*next)->size() != ChunkElements(list.elements(index), chunk) * width) return mismatch();
    }
  }
  return next == chunks.end() ? absl::OkStatus() : mismatch();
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
  if (const stored::Stepped& step = entry.stepped(); !step.tensors().empty()) {
    const TensorList& tensors = *shard.tensors();
    RETURN_IF_ERROR(CheckChunks(tensors, step.tensors(), chunks));
    ASSIGN_OR_RETURN(change.adaptor_, OptimizerAdaptor::Create(step.hyperparameters(), tensors));
    shard.BeginStep(step.outcome().step(), step.tensors().size());
    RETURN_IF_ERROR(shard.PrepareStep(
        {step.tensors().data(), static_cast<size_t>(step.tensors().size())}, *change.adaptor_));
  } else if (!entry.uploaded().amended().empty()) {
    ASSIGN_OR_RETURN(change.amended_, shard.tensors()->Amended(entry.uploaded().amended()));
  } else if (entry.has_uploaded()) {
    ASSIGN_OR_RETURN(change.upload_, TensorList::Create(entry.uploaded().tensors()));
    RETURN_IF_ERROR(CheckChunks(*change.upload_, Positions(change.upload_->size()), chunks));
    RETURN_IF_ERROR(shard.PrepareInstall(*change.upload_, slots));
  } else if (entry.kind_case() == stored::JournalEntry::KIND_NOT_SET) {
    return StateLost("a journal entry is of a kind that this release does not know");
  }
  return change;
}

bool Change::Apply(std::vector<BufferRef> chunks, uint64_t step) const {
  if (adaptor_) return shard_->ApplyStep(entry_->stepped(), std::move(chunks), *adaptor_);
  if (amended_) shard_->Amend(amended_);
  if (upload_) shard_->Install(*upload_, std::move(chunks), slots_, step);
  return true;
}

absl::Status InstallRecord(Shard& shard, const stored::Manifest& manifest, ChunkSource& chunks,
                           size_t slots) {
  ASSIGN_OR_RETURN(const TensorListRef list, TensorList::Create(manifest.tensors()));
  RETURN_IF_ERROR(shard.PrepareInstall(*list, slots));
  std::vector<BufferRef> values(list->first_chunk(list->size()));
  for (BufferRef& chunk : values) {
    ASSIGN_OR_RETURN(chunk, chunks.Next());
  }
  shard.Install(*list, std::move(values), slots, manifest.model().rounds().step());
  return absl::OkStatus();
}

absl::StatusOr<PinnedTensors> PinRecord(const stored::Manifest& manifest,
                                        std::unique_ptr<ChunkSource> chunks, bool with_state) {
  std::vector<v1::Tensor> specs;
  for (const v1::Tensor& spec : manifest.tensors()) {
    if (with_state || spec.role() != v1::ROLE_STATE) specs.push_back(spec);
  }
  PinnedTensors pinned{.included = Positions(specs.size()), .chunks = std::move(chunks)};
  ASSIGN_OR_RETURN(pinned.list, TensorList::Create(std::move(specs)));
  return pinned;
}

}  // namespace stepwell::server
