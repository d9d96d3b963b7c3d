#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "server/optim/simple_optimizer.h"

namespace stepwell::optim {

// Calls `work` for each index below `count`, on any threads. They cover about `elements` in all.
using ForEachIndex =
    absl::FunctionRef<void(size_t count, uint64_t elements, absl::FunctionRef<void(size_t)> work)>;

// A parameter that is not empty, with its gradient and its state, for one step. It stays in its
// chunks. A slot that is smaller than the parameter is cut alike, so later chunks have none of it.
class WholeTensor {
 public:
  // The gradient of a chunk, which may be made in `scratch`. For any thread.
  using GradientOf =
      absl::FunctionRef<std::span<const float>(size_t chunk, std::vector<float>& scratch)>;

  // All the arguments must outlive it.
  WholeTensor(std::span<const uint64_t> shape, std::span<Chunk> chunks, uint64_t steps,
              GradientOf gradient, ForEachIndex for_each);

  std::span<const uint64_t> shape() const { return shape_; }
  uint64_t elements() const { return elements_; }
  size_t chunks() const { return chunks_.size(); }
  uint64_t steps() const { return steps_; }  // Counting this one.
  ForEachIndex for_each() const { return for_each_; }

  // Shows `visit` each chunk with the position of its first element, on any threads. Returns
  // whether every call returned true.
  using Visit = absl::FunctionRef<bool(const ChunkStep& step, uint64_t first)>;
  bool ForEachChunk(Visit visit);
  // The same, in order and on this thread.
  bool ForEachChunkInOrder(Visit visit);

  // Copy a whole slot out of its chunks, and back into them.
  std::vector<float> ReadSlot(std::string_view name);
  void WriteSlot(std::string_view name, std::span<const float> values);

 private:
  bool VisitChunk(size_t index, Visit visit);

  std::span<const uint64_t> shape_;
  std::span<Chunk> chunks_;
  uint64_t elements_ = 1;
  uint64_t steps_;
  GradientOf gradient_;
  ForEachIndex for_each_;
};

// A sum with a term from each chunk of a tensor. Threads may add in any order, and the bits are the
// same.
class ChunkSum {
 public:
  explicit ChunkSum(const WholeTensor& tensor) : terms_(tensor.chunks()) {}

  // Adds the squares of `values` as the term of the chunk that starts at element `first`.
  void AddSquares(uint64_t first, std::span<const float> values);
  double total() const;

 private:
  std::vector<double> terms_;
};

}  // namespace stepwell::optim
