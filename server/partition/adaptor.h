#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "server/optim/simple_optimizer.h"
#include "server/optim/whole_tensor.h"
#include "server/partition/compute_pool.h"
#include "server/partition/tensor_list.h"
#include "stepwell/v1/optimizer.pb.h"

namespace stepwell::server {

using optim::Chunk;

// Applies one step's hyperparameters to a model. It handles what the optimizers leave out:
// parameter groups, the creation of optimizer state, and devices. Immutable.
class OptimizerAdaptor {
 public:
  // InvalidArgument if a hyperparameter is out of range, or the groups do not fit `tensors`.
  static absl::StatusOr<OptimizerAdaptor> Create(const v1::Hyperparameters& hyperparameters,
                                                 const TensorList& tensors);

  // InvalidArgument if `upload` has state in a slot that no group uses, which a step would ignore,
  // or a parameter that the optimizer cannot step.
  absl::Status CheckState(const TensorList& upload) const;

  // InvalidArgument if the parameter's optimizer cannot step it. Here and below, `tensor` is the
  // position of `spec`, and one that has been added since Create is in no group.
  absl::Status CheckSteps(uint32_t tensor, const v1::Tensor& spec) const;

  const v1::Optimizer& config(uint32_t tensor) const { return RuleFor(tensor).config; }
  // The state that a parameter needs.
  const optim::SlotSpecs& slots(uint32_t tensor, const v1::Tensor& spec) const {
    return spec.shape().size() < 2 ? RuleFor(tensor).vector_slots : RuleFor(tensor).matrix_slots;
  }
  // The parameter's optimizer if that needs the whole tensor. Null if it steps chunk by chunk.
  const optim::WholeTensorOptimizer* whole(uint32_t tensor) const { return RuleFor(tensor).whole; }

  // Whether Equip would have nothing to do.
  bool IsEquipped(uint32_t tensor, const v1::Tensor& spec, size_t index, Chunk& chunk) const;

  // Gives `chunk`, which is at `index` in this shard's part, the state that it lacks, on the
  // chunk's device. A slot made here is not part of the model until a step has used it.
  void Equip(uint32_t tensor, const v1::Tensor& spec, size_t index, Chunk& chunk,
             const Origin& origin) const;

  // Replaces the values of a parameter's chunk, which nobody else may hold. For each element that
  // changes, it resets any optimizer state that would bring the old value back.
  void SetValues(uint32_t tensor, Chunk& chunk, BufferRef values) const;

  // Takes step number `count` of this parameter or table on an equipped chunk that nobody else
  // holds. Returns false if a new value is not finite.
  [[nodiscard]] bool Step(uint32_t tensor, uint64_t count, Chunk& chunk,
                          std::span<const float> gradient,
                          const optim::Scalars* scalars = nullptr) const;
  // As Step, for all the `chunks` of a parameter that is stepped whole.
  [[nodiscard]] bool StepWhole(uint32_t tensor, const v1::Tensor& spec, uint64_t count,
                               std::span<Chunk> chunks, optim::WholeTensor::GradientOf gradient,
                               ComputePool& pool) const;
  // Updates the optimizer's scalars. Every shard calls it after Step or StepWhole.
  void Advance(uint32_t tensor, uint64_t count, optim::Scalars& scalars) const;

 private:
  struct Rule {
    std::unique_ptr<const optim::SimpleOptimizer> optimizer;
    // One of these is that optimizer, and the other is null.
    const optim::ChunkOptimizer* by_chunk;
    const optim::WholeTensorOptimizer* whole;
    optim::SlotSpecs vector_slots;
    optim::SlotSpecs matrix_slots;  // For two dimensions or more.
    v1::Optimizer config;
  };

  absl::Status AddRule(const v1::Optimizer& config);
  absl::Status AddGroup(const v1::Group& group, const TensorList& tensors);
  const Rule& RuleFor(uint32_t tensor) const {
    return rules_[tensor < rule_of_.size() ? rule_of_[tensor] : 0];
  }

  std::vector<Rule> rules_;  // The first is for parameters in no group.
  std::vector<uint32_t> rule_of_;
  bool groups_parameters_ = false;
};

}  // namespace stepwell::server
