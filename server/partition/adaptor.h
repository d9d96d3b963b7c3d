#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/optim/simple_optimizer.h"
#include "server/partition/tensor_list.h"
#include "stepwell/v1/optimizer.pb.h"

namespace stepwell::server {

using optim::Chunk;

// Applies one step's hyperparameters to a model: it does for every SimpleOptimizer what they all
// leave out, which is groups, the life of their state, and devices. Immutable.
class OptimizerAdaptor {
 public:
  // InvalidArgument if a hyperparameter is out of range, or the groups do not fit `tensors`.
  static absl::StatusOr<OptimizerAdaptor> Create(const v1::Hyperparameters& hyperparameters,
                                                 const TensorList& tensors);

  // InvalidArgument if `upload` has state in a slot that no group uses, which a step would ignore,
  // or a parameter that the optimizer cannot step.
  absl::Status CheckState(const TensorList& upload) const;

  // The state that a parameter needs. One added since Create is in no group.
  const optim::SlotSpecs& slots(uint32_t tensor) const { return RuleFor(tensor).slots; }
  double lr(uint32_t tensor) const { return RuleFor(tensor).config.lr(); }

  // Whether Equip would have nothing to do.
  bool IsEquipped(uint32_t tensor, Chunk& chunk) const;

  // Gives `chunk` the state that it lacks, on the chunk's device. A slot made here is not part of
  // the model until a step has used it.
  void Equip(uint32_t tensor, Chunk& chunk, const Origin& origin = {}) const;

  // Gives other `values` to a parameter's chunk that nobody else holds. Where they differ, state
  // that would bring the old ones back starts afresh.
  void SetValues(uint32_t tensor, Chunk& chunk, BufferRef values) const;

  // Takes step number `count` of this parameter or table on an equipped chunk that nobody else
  // holds. Returns false if a new value is not finite.
  [[nodiscard]] bool Step(uint32_t tensor, uint64_t count, Chunk& chunk,
                          std::span<const float> gradient) const;

 private:
  struct Rule {
    std::unique_ptr<const optim::SimpleOptimizer> optimizer;
    optim::SlotSpecs slots;
    v1::Optimizer config;
  };

  absl::Status AddRule(const v1::Optimizer& config);
  absl::Status AddGroup(const v1::Group& group, const TensorList& tensors);
  const Rule& RuleFor(uint32_t tensor) const {
    return rules_[tensor < rule_of_.size() ? rule_of_[tensor] : 0];
  }

  std::vector<Rule> rules_;  // The first is for parameters in no group.
  std::vector<uint32_t> rule_of_;
};

// The kind of optimizer, as its field in v1::Optimizer is named: "adamw".
std::string OptimizerName(const v1::Optimizer& config);

}  // namespace stepwell::server
