#include "server/partition/placement.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "base/errors.h"
#include "proto/delta.h"
#include "proto/tensors.h"
#include "server/optim/optimizers.h"
#include "server/partition/state_spec.h"
#include "tensor/chunks.h"

namespace stepwell::server {
namespace {

void AddBytes(const v1::Tensor& tensor, std::vector<uint64_t>& bytes) {
  for (size_t shard = 0; shard < bytes.size(); ++shard) {
    bytes[shard] += PartOf(tensor, shard).count * ElementBytes(FromProto(tensor.dtype()));
  }
}

// Every shard gets the same number of runs of `unit` elements, and the emptiest get those left
// over. Splitting each tensor, and not just the total, also levels a push that has only some of
// them.
void Cut(v1::Tensor& tensor, const std::vector<uint64_t>& bytes, uint64_t unit = kChunkElements) {
  const uint64_t elements = ElementCount(tensor);
  const uint64_t units = (elements + unit - 1) / unit;
  std::vector<size_t> emptiest(bytes.size());
  std::iota(emptiest.begin(), emptiest.end(), 0);
  std::ranges::stable_sort(emptiest, {}, [&](size_t shard) { return bytes[shard]; });

  std::vector<uint64_t> counts(bytes.size(), units / bytes.size());
  for (size_t extra = 0; extra < units % bytes.size(); ++extra) ++counts[emptiest[extra]];
  uint64_t cut = 0;
  tensor.add_cuts(cut);
  for (const uint64_t count : counts) {
    cut = std::min(elements, cut + count * unit);
    tensor.add_cuts(cut);
  }
}

void PutOnEmptiest(v1::Tensor& tensor, const std::vector<uint64_t>& bytes) {
  const size_t home = std::ranges::min_element(bytes) - bytes.begin();
  for (size_t cut = 0; cut <= bytes.size(); ++cut) {
    tensor.add_cuts(cut <= home ? 0 : ElementCount(tensor));
  }
}

bool NeedsWholeTensors(const v1::Optimizer& config) {
  const optim::OptimizerOr optimizer = optim::MakeOptimizer(config);
  return optimizer.ok() &&
         dynamic_cast<const optim::WholeTensorOptimizer*>(optimizer->get()) != nullptr;
}

// The names of those of `tensors` that must not be cut. A parameter that is `added` to a model is
// in no group yet, and may be about to join any.
absl::flat_hash_set<std::string> KeptWhole(std::span<const v1::Tensor> tensors,
                                           const v1::Hyperparameters& hyperparameters, bool added) {
  bool ungrouped_are_whole = NeedsWholeTensors(hyperparameters.optimizer());
  absl::flat_hash_map<std::string, bool> grouped;
  for (const v1::Group& group : hyperparameters.groups()) {
    const bool whole = NeedsWholeTensors(group.optimizer());
    ungrouped_are_whole |= whole && added;
    for (const std::string& name : group.params()) grouped[name] = whole;
  }
  absl::flat_hash_set<std::string> names;
  for (const v1::Tensor& tensor : tensors) {
    const auto group = grouped.find(tensor.name());
    const bool whole = group != grouped.end() ? group->second : ungrouped_are_whole;
    if ((whole && tensor.role() == v1::ROLE_PARAMETER) || IsFactor(tensor, tensor.slot())) {
      names.insert({tensor.name(), tensor.shares()});
    }
  }
  return names;
}

}  // namespace

void Place(std::span<v1::Tensor> tensors, const TensorList& model,
           const v1::Hyperparameters& hyperparameters, size_t shards) {
  if (shards == 1) return;
  std::vector<uint64_t> bytes = ShardBytes(model, shards);
  const auto whole = KeptWhole(tensors, hyperparameters, /*added=*/model.size() > 0);
  absl::flat_hash_map<std::string, const v1::Tensor*> placed;
  for (v1::Tensor& tensor : tensors) {
    if (tensor.role() != v1::ROLE_STATE) {
      if (const auto owner = placed.find(tensor.shares()); owner != placed.end()) {
        *tensor.mutable_cuts() = owner->second->cuts();
      } else if (whole.contains(tensor.name())) {
        PutOnEmptiest(tensor, bytes);
      } else {
        Cut(tensor, bytes);
      }
      AddBytes(tensor, bytes);
      placed[tensor.name()] = &tensor;
    } else if (const auto owner = placed.find(tensor.name()); owner != placed.end()) {
      *tensor.mutable_cuts() = StateSpec(*owner->second, tensor.slot()).cuts();
    } else if (const std::optional<uint32_t> index = model.Find(tensor.name())) {
      *tensor.mutable_cuts() = StateSpec(model[*index], tensor.slot()).cuts();
    }
  }
}

void PlacePublished(std::span<v1::Tensor> tensors, size_t shards) {
  if (shards == 1) return;
  std::vector<uint64_t> bytes(shards);
  for (const v1::Tensor& tensor : tensors) {
    if (!tensor.cuts().empty()) AddBytes(tensor, bytes);
  }
  for (v1::Tensor& tensor : tensors) {
    if (!tensor.cuts().empty()) continue;
    Cut(tensor, bytes, kSpanBytes / ElementBytes(FromProto(tensor.dtype())));
    AddBytes(tensor, bytes);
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
