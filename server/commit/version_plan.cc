#include "server/commit/version_plan.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "proto/delta.h"
#include "proto/tensors.h"
#include "server/partition/new_version.h"
#include "server/partition/placement.h"

namespace stepwell::server {
namespace {

// Whether `given` has the same tensors as `model`, in any order.
bool IsSameList(const TensorList& given, const TensorList& model) {
  return given.size() == model.size() &&
         std::ranges::all_of(given.all(), [&](const v1::Tensor& tensor) {
           const std::optional<uint32_t> old = model.Find(tensor.name());
           return old && HaveSameLayout(model[*old], tensor) &&
                  model[*old].file_dtype() == tensor.file_dtype() &&
                  std::ranges::equal(model[*old].aliases(), tensor.aliases());
         });
}

// A tensor whose layout is unchanged keeps its shards, because it may have been sent as a delta.
std::vector<v1::Tensor> PlaceVersion(const TensorList& given, const TensorList& model,
                                     size_t shards) {
  std::vector<v1::Tensor> placed(given.all().begin(), given.all().end());
  for (v1::Tensor& tensor : placed) {
    const std::optional<uint32_t> old = model.Find(tensor.name());
    if (old && HaveSameLayout(model[*old], tensor)) *tensor.mutable_cuts() = model[*old].cuts();
  }
  PlacePublished(placed, shards);
  return placed;
}

}  // namespace

absl::StatusOr<VersionPlan> VersionPlan::Create(uint64_t version,
                                                std::span<StagedValues* const> parts,
                                                const TensorList& model, size_t shards) {
  std::vector<v1::Tensor> specs;
  std::vector<Source> sources;
  for (StagedValues* const part : parts) {
    for (uint32_t index = 0; index < part->tensors().size(); ++index) {
      specs.push_back(part->tensors()[index]);
      sources.push_back({part, index});
    }
  }
  if (specs.empty()) return InvalidArgument("there are no tensors to publish");
  ASSIGN_OR_RETURN(const TensorListRef given, TensorList::Create(std::move(specs)));

  const bool same = IsSameList(*given, model);
  const std::vector<v1::Tensor> fresh =
      same ? std::vector<v1::Tensor>() : PlaceVersion(*given, model, shards);
  VersionPlan plan;
  plan.shards_.resize(shards);
  for (size_t shard = 0; shard < shards; ++shard) {
    stored::Published& entry = plan.shards_[shard].entry;
    entry.set_version(version);
    for (const v1::Tensor& tensor : fresh) (*entry.add_tensors() = tensor).set_shard(shard);
  }
  for (const v1::Tensor& tensor : same ? model.all() : fresh) {
    plan.Add(tensor, sources[given->Find(tensor.name()).value_or(0)]);
  }
  return plan;
}

void VersionPlan::Add(const v1::Tensor& placed, Source source) {
  const size_t in_span = ChunksInSpan(ElementBytes(FromProto(placed.dtype())));
  for (size_t index = 0; index < shards_.size(); ++index) {
    Shard& shard = shards_[index];
    const Part own = PartOf(placed, index);
    const size_t start = own.offset / kChunkElements;
    const size_t end = start + ChunkCount(own.count);
    for (size_t first = start; first < end; first += in_span) {
      const bool is_delta = source.part->IsEncoded(source.tensor, first);
      shard.entry.add_deltas(is_delta);
      const size_t last = is_delta ? first + 1 : std::min(first + in_span, end);
      for (source.chunk = first; source.chunk < last; ++source.chunk) {
        shard.chunks.push_back(source);
        shard.bytes += source.part->BytesOf(source.tensor, source.chunk);
      }
    }
  }
}

absl::StatusOr<BufferRef> VersionPlan::Next(size_t shard) {
  Shard& own = shards_[shard];
  if (own.taken == own.chunks.size()) return BufferRef();
  const Source& source = own.chunks[own.taken++];
  return source.part->Take(source.tensor, source.chunk);
}

}  // namespace stepwell::server
