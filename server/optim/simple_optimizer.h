#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "absl/container/inlined_vector.h"
#include "tensor/buffer.h"

namespace stepwell::optim {

// One tensor of optimizer state, with a float for each element of the parameter, or for each row.
struct Slot {
  std::string name;  // As torch.optim calls it: "exp_avg".
  BufferRef values;
  bool fresh = false;  // Holds its initial value: no step has used it yet.
};

// What an optimizer remembers about one chunk. It is a record: a count and named tensors, which
// can be saved, loaded and moved with no knowledge of the optimizer.
struct State {
  uint64_t steps = 0;
  absl::InlinedVector<Slot, 2> slots;
  size_t row_width = 0;  // If the chunk is rows of a table, and otherwise 0.

  // Null if there is no such slot.
  Slot* Find(std::string_view name);
};

// A chunk of a parameter, or some rows of a table.
struct Chunk {
  BufferRef values;
  State state;
};

struct SlotSpec {
  std::string_view name;
  float initial_value = 0;
  bool per_row = false;  // It has one float for each row, and so suits only a table.
  // The rule works a value out from it, so it returns to `initial_value` if the value is replaced.
  bool implies_value = false;
};
using SlotSpecs = absl::InlinedVector<SlotSpec, 3>;

// An update rule for one tensor, after Burn's trait of the same name. It knows nothing of missing
// gradients, names, shards or storage: OptimizerAdaptor does that for every optimizer.
// Immutable, and so safe to share between threads.
class SimpleOptimizer {
 public:
  virtual ~SimpleOptimizer() = default;

  // The state that Step needs under this optimizer's options.
  virtual SlotSpecs slots() const = 0;

  // Updates `param` and the slots of `state` in place. The caller has put every slot of slots() in
  // `state`, unshared and on the parameter's device, and has counted this step in `state.steps`; it
  // clears `fresh` afterwards. Returns false if a new value is not finite. The bits depend on the
  // arguments alone, never on the CPU or on how a tensor was cut into chunks.
  [[nodiscard]] virtual bool Step(double lr, std::span<float> param, std::span<const float> grad,
                                  State& state) const = 0;

  // `state` with every slot on `device`. Slots that are already there are not copied.
  static State ToDevice(State state, Device& device);
};

}  // namespace stepwell::optim
