// The values that a client sends: checked, and cut into frames.

#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/call.h"
#include "stepwell/tables.h"
#include "stepwell/tensors.h"
#include "stepwell/v1/tensor.pb.h"
#include "tensor/dtype.h"

namespace stepwell {
inline namespace client {

template <typename T>
using Repeated = google::protobuf::RepeatedPtrField<T>;

inline size_t CountOf(const Values& values) {
  return std::visit([](auto elements) { return elements.size(); }, values);
}

inline DType DTypeOf(const Values& values) {
  return std::holds_alternative<std::span<const float>>(values) ? DType::kF32 : DType::kI64;
}

// One tensor's values on their way to the server.
struct Outgoing {
  // Its position in the list that the call refers to.
  uint32_t index = 0;
  Values values;
  v1::DType wire = v1::DTYPE_F32;
  // Where in the tensor the values begin, if they are one shard's part of it. That is always at
  // the start of a block of DTYPE_Q8.
  uint64_t offset = 0;
  // As in v1::Slice.
  bool sets = false;
};

// Appends tensors that are to be created to `list`, which starts empty, and returns their values.
// InvalidArgument if a tensor's values do not fill its shape, or are of the wrong type.
absl::StatusOr<std::vector<Outgoing>> ListNewTensors(const std::vector<Tensor>& params,
                                                     const std::vector<Tensor>& buffers,
                                                     const Tables& tables, DeviceKind device,
                                                     Repeated<v1::Tensor>& list);

// Owns values that have to outlive the user's call.
class ValuesCopy {
 public:
  // Copies `values`, and points them at the copy, which stays in place when this object moves.
  explicit ValuesCopy(Values& values);
  ValuesCopy(ValuesCopy&&) = default;
  ValuesCopy& operator=(ValuesCopy&&) = default;

 private:
  std::variant<std::vector<float>, std::vector<int64_t>> elements_;
};

// Packs tensors into frames, borrowing their values unless they have to be converted.
class FrameFiller {
 public:
  explicit FrameFiller(std::span<const Outgoing> tensors) : rest_(tensors) {}

  // Fills the next frame of `call`, and lists its contents in `slices`.
  void Fill(Call& call, Repeated<v1::Slice>& slices);

  bool done() const { return rest_.empty(); }

 private:
  std::span<const Outgoing> rest_;
  size_t offset_ = 0;  // In the first of them.
};

// Writes every frame of `tensors` but the last, which is left in `frame` and `call` for the caller
// to complete and write. What `frame` holds at the start goes out with the first.
template <typename Frame>
absl::Status WriteLeadingFrames(std::span<const Outgoing> tensors, Frame& frame, Call& call,
                                absl::Time deadline) {
  for (FrameFiller filler(tensors);; frame.Clear()) {
    filler.Fill(call, *frame.mutable_slices());
    if (filler.done()) return absl::OkStatus();
    if (absl::Status written = call.Write(frame, deadline); !written.ok()) return written;
  }
}

}  // namespace client
}  // namespace stepwell
