#include "server/partition/placement.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "base/errors.h"
#include "proto/tensors.h"
#include "tensor/chunks.h"

namespace stepwell::server {
namespace {

void AddBytes(const v1::Tensor& tensor, std::vector<uint64_t>& bytes) {
  for (size_t shard = 0; shard < bytes.size(); ++shard) {
    bytes[shard] += PartOf(tensor, shard).count * ElementBytes(FromProto(tensor.dtype()));
  }
}

// Every shard gets the same number of chunks, and the emptiest get those left over. Splitting each
// tensor, and not just the total, also levels a push that has only some of them.
void Cut(v1::Tensor& tensor, const std::vector<uint64_t>& bytes) {
  const uint64_t elements = ElementCount(tensor);
  std::vector<size_t> emptiest(bytes.size());
  std::iota(emptiest.begin(), emptiest.end(), 0);
  std::ranges::stable_sort(emptiest, {}, [&](size_t shard) { return bytes[shard]; });

  std::vector<uint64_t> chunks(bytes.size(), ChunkCount(elements) / bytes.size());
  for (size_t extra = 0; extra < ChunkCount(elements) % bytes.size(); ++extra) {
    ++chunks[emptiest[extra]];
  }
  uint64_t cut = 0;
  tensor.add_cuts(cut);
  for (const uint64_t count : chunks) {
    cut = std::min(elements, cut + count * kChunkElements);
    tensor.add_cuts(cut);
  }
}

}  // namespace

void Place(std::span<v1::Tensor> tensors, const TensorList& model, size_t shards) {
  if (shards == 1) return;
  std::vector<uint64_t> bytes = ShardBytes(model, shards);
  absl::flat_hash_map<std::string, const v1::Tensor*> placed;
  for (v1::Tensor& tensor : tensors) {
    if (tensor.role() != v1::ROLE_STATE) {
      if (const auto owner = placed.find(tensor.shares()); owner != placed.end()) {
        *tensor.mutable_cuts() = owner->second->cuts();
      } else {
        Cut(tensor, bytes);
      }
      AddBytes(tensor, bytes);
      placed[tensor.name()] = &tensor;
    } else if (const auto owner = placed.find(tensor.name()); owner != placed.end()) {
      *tensor.mutable_cuts() = owner->second->cuts();
    } else if (const std::optional<uint32_t> index = model.Find(tensor.name())) {
      *tensor.mutable_cuts() = model[*index].cuts();
    }
  }
}

std::vector<uint64_t> ShardBytes(const TensorList& model, size_t shards) {
  std::vector<uint64_t> bytes(shards);
  for (const v1::Tensor& tensor : model.values()) AddBytes(tensor, bytes);
  return bytes;
}

absl::StatusOr<std::vector<double>> SumByTensor(const TensorList& model,
                                                std::span<const uint32_t> tensors,
                                                std::vector<std::span<const double>> by_shard) {
  std::vector<double> sums;
  sums.reserve(tensors.size());
  for (const uint32_t index : tensors) {
    double sum = 0;
    for (size_t shard = 0; shard < by_shard.size(); ++shard) {
      std::span<const double>& rest = by_shard[shard];
      const size_t chunks = ChunkCount(PartOf(model[index], shard).count);
      if (chunks > rest.size())
        return StateLost("shard ", shard, " has other tensors than the lead");
      for (const double term : rest.first(chunks)) sum += term;
      rest = rest.subspan(chunks);
    }
    sums.push_back(sum);
  }
  return sums;
}

}  // namespace stepwell::server
