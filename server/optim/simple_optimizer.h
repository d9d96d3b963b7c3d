#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "stepwell/v1/tensor.pb.h"
#include "tensor/buffer.h"

namespace stepwell::optim {

class WholeTensor;

// A chunk's part of one tensor of optimizer state.
struct Slot {
  std::string name;  // As torch.optim calls it: "exp_avg".
  BufferRef values;
  bool fresh = false;  // Holds its initial value: no step has used it yet.
};

// Numbers that an optimizer keeps for a parameter as a whole.
using Scalars = google::protobuf::RepeatedPtrField<v1::Scalar>;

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
  // The rule derives the parameter's value from this slot, so the slot is reset to `initial_value`
  // if that value is replaced.
  bool implies_value = false;
};
using SlotSpecs = absl::InlinedVector<SlotSpec, 4>;

// An update rule for one tensor, after Burn's trait of the same name. It knows nothing of missing
// gradients, names, shards or storage: OptimizerAdaptor does that for every optimizer. It is either
// a ChunkOptimizer or a WholeTensorOptimizer. Immutable, and so safe to share between threads.
//
// For either kind of Step, the caller has put every slot of slots() in the state, unshared and on
// the parameter's device, and has counted this step; it clears `fresh` afterwards. Step updates the
// values and the slots in place, and returns false if a new value is not finite. The bits depend on
// the arguments alone, never on the CPU or the number of threads.
class SimpleOptimizer {
 public:
  virtual ~SimpleOptimizer() = default;

  // The state that a parameter of `rank` dimensions needs under this optimizer's options.
  virtual SlotSpecs slots(size_t rank) const = 0;

  // `state` with every slot on `device`. Slots that are already there are not copied.
  static State ToDevice(State state, Device& device);
};

// One step of one chunk.
struct ChunkStep {
  double lr = 0;
  std::span<float> param;
  std::span<const float> grad;
  State& state;
  const Scalars* scalars = nullptr;  // As the step before left them.

  // This step, with other `values` in the parameter's place.
  ChunkStep Into(std::span<float> values) const { return {lr, values, grad, state, scalars}; }
  // The values of a slot that has one for each element.
  float* slot(std::string_view name) const;
  bool IsFresh(std::string_view slot) const { return state.Find(slot)->fresh; }
};

// Steps each element by itself, so its bits do not depend on how a tensor was cut into chunks.
class ChunkOptimizer : public SimpleOptimizer {
 public:
  [[nodiscard]] virtual bool Step(const ChunkStep& step) const = 0;

  // Brings a parameter's `scalars` up to date, once all its chunks have taken step number `steps`.
  virtual void Advance(double lr, uint64_t steps, Scalars& scalars) const = 0;

  // Whether it can step just the rows that have gradients, whose slots are never fresh.
  virtual bool steps_tables() const = 0;
};

// Needs a norm or a product of the whole tensor.
class WholeTensorOptimizer : public SimpleOptimizer {
 public:
  [[nodiscard]] virtual bool Step(double lr, WholeTensor& tensor) const = 0;

  // InvalidArgument if it cannot step a parameter of this shape.
  virtual absl::Status CheckShape(std::span<const uint64_t> /*shape*/) const {
    return absl::OkStatus();
  }

  // The most memory that a step takes while it runs, besides a few chunks for each thread.
  virtual uint64_t ScratchBytes(std::span<const uint64_t> /*shape*/) const { return 0; }
};

// The scalar of that name, or `initial` if there is none. `scalars` may be null.
float ScalarOr(const Scalars* scalars, std::string_view name, double initial);
void SetScalar(Scalars& scalars, std::string_view name, double value);

}  // namespace stepwell::optim
