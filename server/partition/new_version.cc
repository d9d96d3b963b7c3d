#include "server/partition/new_version.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "proto/delta.h"
#include "proto/error_detail.h"
#include "proto/tensors.h"

namespace stepwell::server {
namespace {

// Its checksum and its count of none.
constexpr size_t kEmptyDeltaBytes = sizeof(uint64_t) + sizeof(uint32_t);

absl::Status VersionMisfit() { return StateLost("a version in the log does not fit its tensors"); }

absl::Status WrongBase(const v1::Tensor& tensor) {
  return WithDetail(InvalidArgument("a delta of ", Describe(tensor), " was made from values that ",
                                    "the model does not have; publish it whole"),
                    v1::ErrorDetail::REASON_WRONG_BASE, tensor.name());
}

// A delta, and the chunks that it is for. Those start out as the old version's.
struct Patch {
  const v1::Tensor* tensor;
  const Buffer* delta;
  std::span<BufferRef> chunks;
  absl::Status status;
};

absl::Status ApplyPatch(const Patch& patch, Device& device) {
  const size_t width = ElementBytes(FromProto(patch.tensor->dtype()));
  const auto delta = Delta::Parse(patch.delta->bytes(), width, SizeOfChunks(patch.chunks) / width);
  RETURN_IF_ERROR(Annotate(delta.status(), Describe(*patch.tensor)));
  std::vector<std::span<std::byte>> pieces;
  for (BufferRef& chunk : patch.chunks) {
    if (delta->Touches(pieces.size() * kChunkElements, kChunkElements)) {
      chunk = device.Copy(*chunk, {kNetworkStep, "publish", patch.tensor->name()});
    }
    pieces.push_back(chunk->bytes());
  }
  return delta->ApplyTo(pieces) ? absl::OkStatus() : WrongBase(*patch.tensor);
}

// Fills in `version.values`, with the old ones wherever there is a delta, and lists the deltas.
absl::StatusOr<std::vector<Patch>> LayOutVersion(const stored::Published& entry,
                                                 std::span<const BufferRef> chunks,
                                                 const DensePartition& dense, NewVersion& version) {
  const TensorList& list = *version.list;
  const TensorList& old_list = *dense.tensors();
  const std::vector<BufferRef> old_values = dense.Values();
  version.values.resize(list.first_chunk(list.size()));
  std::vector<Patch> patches;
  auto is_delta = entry.deltas().begin();
  auto next = chunks.begin();
  for (size_t index = 0; index < list.size(); ++index) {
    const v1::Tensor& tensor = list[index];
    const size_t width = ElementBytes(FromProto(tensor.dtype()));
    const size_t count = ChunkCount(list.elements(index));
    for (size_t first = 0; first < count; first += ChunksInSpan(width)) {
      const std::span span = std::span(version.values)
                                 .subspan(list.first_chunk(index) + first,
                                          std::min(ChunksInSpan(width), count - first));
      if (is_delta == entry.deltas().end() || next == chunks.end()) return VersionMisfit();
      if (*is_delta++) {
        const std::optional<uint32_t> old = old_list.Find(tensor.name());
        if (!old || !HaveSameLayout(old_list[*old], tensor)) return WrongBase(tensor);
        if (old_list.elements(*old) != list.elements(index)) return VersionMisfit();
        std::copy_n(&old_values[old_list.first_chunk(*old) + first], span.size(), span.begin());
        patches.push_back({&tensor, next++->get(), span});
        continue;
      }
      for (size_t chunk = 0; chunk < span.size(); ++chunk) {
        const size_t bytes = ChunkElements(list.elements(index), first + chunk) * width;
        if (next == chunks.end() || (*next)->size() != bytes) return VersionMisfit();
        span[chunk] = *next++;
      }
    }
  }
  if (next != chunks.end()) return VersionMisfit();
  return patches;
}

}  // namespace

absl::StatusOr<NewVersion> MakeVersion(const stored::Published& entry,
                                       std::span<const BufferRef> chunks, DensePartition& dense,
                                       Workspace& workspace) {
  NewVersion version{.list = dense.tensors()};
  if (!entry.tensors().empty()) {
    ASSIGN_OR_RETURN(version.list, TensorList::Create(entry.tensors()));
    RETURN_IF_ERROR(
        CheckVersionFits(DensePartition::Footprint(*version.list, 0), workspace.budget));
  }
  ASSIGN_OR_RETURN(std::vector<Patch> patches, LayOutVersion(entry, chunks, dense, version));
  uint64_t copies = 0;
  for (const Patch& patch : patches) {
    if (patch.delta->size() > kEmptyDeltaBytes) copies += SizeOfChunks(patch.chunks);
  }
  RETURN_IF_ERROR(dense.ReserveForVersion(SizeOfChunks(chunks) + copies, entry.tensors_size()));
  workspace.pool.ForEach(patches.size(), copies, [&](size_t index) {
    patches[index].status = ApplyPatch(patches[index], workspace.device);
  });
  for (const Patch& patch : patches) RETURN_IF_ERROR(patch.status);
  return version;
}

absl::Status CheckVersionFits(uint64_t footprint, const MemoryBudget& budget) {
  if (footprint <= budget.limit() / 2) return absl::OkStatus();
  return NoMemoryForVersion(2 * footprint, budget.limit() - budget.reserved());
}

bool HaveSameLayout(const v1::Tensor& a, const v1::Tensor& b) {
  return a.dtype() == b.dtype() && std::ranges::equal(a.shape(), b.shape());
}

}  // namespace stepwell::server
