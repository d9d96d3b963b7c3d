// Which shard holds which chunks. Each holds one run of a tensor, and the runs are in shard order.

#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "server/partition/tensor_list.h"
#include "stepwell/v1/optimizer.pb.h"

namespace stepwell::server {

// Gives cuts to `tensors`, which are about to join `model`, so that the shards end up as level as
// whole chunks allow. Optimizer state is cut as its parameter is, and so is a parameter that
// shares its values. A parameter that its optimizer or its state needs whole goes to one shard. On
// one shard nothing is cut.
void Place(std::span<v1::Tensor> tensors, const TensorList& model,
           const v1::Hyperparameters& hyperparameters, size_t shards);

// As Place, for the `tensors` of a published version that have no cuts yet. They are cut between
// spans, so that each of a publisher's deltas is for one shard.
void PlacePublished(std::span<v1::Tensor> tensors, size_t shards);

// The bytes of parameters and buffers on each shard.
std::vector<uint64_t> ShardBytes(const TensorList& model, size_t shards);

// Adds up a number for each chunk of `tensors` into one for each tensor. `by_shard` has each
// shard's numbers, in order. The additions are in chunk order, so the cuts do not change a bit.
absl::StatusOr<std::vector<double>> SumByTensor(const TensorList& model,
                                                std::span<const uint32_t> tensors,
                                                std::vector<std::span<const double>> by_shard);

}  // namespace stepwell::server
