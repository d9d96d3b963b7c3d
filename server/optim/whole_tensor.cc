#include "server/optim/whole_tensor.h"

#include <algorithm>
#include <atomic>
#include <numeric>

#include "server/optim/gradient_kernels.h"
#include "tensor/chunks.h"

namespace stepwell::optim {

WholeTensor::WholeTensor(std::span<const uint64_t> shape, std::span<Chunk> chunks, uint64_t steps,
                         GradientOf gradient, ForEachIndex for_each)
    : shape_(shape), chunks_(chunks), steps_(steps), gradient_(gradient), for_each_(for_each) {
  for (const uint64_t dimension : shape) elements_ *= dimension;
}

bool WholeTensor::VisitChunk(size_t index, Visit visit) {
  Chunk& chunk = chunks_[index];
  std::vector<float> scratch;
  return visit(
      {.param = chunk.values->as<float>(), .grad = gradient_(index, scratch), .state = chunk.state},
      index * kChunkElements);
}

bool WholeTensor::ForEachChunk(Visit visit) {
  std::atomic<bool> all = true;
  for_each_(chunks_.size(), elements_, [&](size_t index) {
    if (!VisitChunk(index, visit)) all = false;
  });
  return all;
}

bool WholeTensor::ForEachChunkInOrder(Visit visit) {
  bool all = true;
  for (size_t index = 0; index < chunks_.size(); ++index) all &= VisitChunk(index, visit);
  return all;
}

std::vector<float> WholeTensor::ReadSlot(std::string_view name) {
  std::vector<float> values;
  for (Chunk& chunk : chunks_) {
    const Slot* slot = chunk.state.Find(name);
    if (slot == nullptr) break;
    const std::span<const float> part = slot->values->as<float>();
    values.insert(values.end(), part.begin(), part.end());
  }
  return values;
}

void WholeTensor::WriteSlot(std::string_view name, std::span<const float> values) {
  for (size_t index = 0; index < ChunkCount(values.size()); ++index) {
    const std::span<float> part = chunks_[index].state.Find(name)->values->as<float>();
    std::ranges::copy(values.subspan(index * kChunkElements, part.size()), part.begin());
  }
}

void ChunkSum::AddSquares(uint64_t first, std::span<const float> values) {
  terms_[first / kChunkElements] += SumOfSquares(values);
}

double ChunkSum::total() const { return std::accumulate(terms_.begin(), terms_.end(), 0.0); }

}  // namespace stepwell::optim
