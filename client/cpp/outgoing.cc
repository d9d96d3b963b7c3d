#include "client/cpp/outgoing.h"

#include <algorithm>

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/cpp/messages.h"
#include "client/cpp/table_messages.h"
#include "proto/tensors.h"
#include "tensor/casts.h"
#include "tensor/quantize.h"

namespace stepwell {
inline namespace client {
namespace {

absl::Status DescribeNew(const Tensor& tensor, v1::Role role, v1::Tensor& out) {
  RETURN_IF_ERROR(CheckName("tensor", tensor.name));
  out.set_name(tensor.name);
  out.mutable_shape()->Add(tensor.shape.begin(), tensor.shape.end());
  out.set_dtype(ToProto(DTypeOf(tensor.values)));
  out.set_role(role);

  if (role == v1::ROLE_PARAMETER && out.dtype() != v1::DTYPE_F32) {
    return InvalidArgument(Describe(out), " holds integers; give it floats, or make it a buffer");
  }
  if (CheckedElementCount(out) != CountOf(tensor.values)) {
    return InvalidArgument(Describe(out), " has shape ", DescribeShape(out), " but ",
                           CountOf(tensor.values), " values; give one value for each element");
  }
  return absl::OkStatus();
}

// Never part of a block, so that a tensor is cut only between them.
size_t ElementsFitting(v1::DType wire, size_t bytes) {
  if (wire == v1::DTYPE_Q8) return bytes / QuantizedBytes(kQuantBlock) * kQuantBlock;
  return bytes / ElementBytes(FromProto(wire));
}

void AddToFrame(const Outgoing& tensor, size_t offset, size_t count, Call& call) {
  if (tensor.wire == ToProto(DTypeOf(tensor.values))) {
    std::visit([&](auto all) { call.Borrow(std::as_bytes(all.subspan(offset, count))); },
               tensor.values);
    return;
  }
  const auto floats = std::get<std::span<const float>>(tensor.values).subspan(offset, count);
  if (tensor.wire == v1::DTYPE_Q8) {
    Quantize(floats, call.Extend(QuantizedBytes(count)));
  } else {
    const DType dtype = FromProto(tensor.wire);
    EncodeFloats(floats, dtype, call.Extend(count * ElementBytes(dtype)));
  }
}

}  // namespace

absl::StatusOr<std::vector<Outgoing>> ListNewTensors(const std::vector<Tensor>& params,
                                                     const std::vector<Tensor>& buffers,
                                                     const Tables& tables, DeviceKind device,
                                                     Repeated<v1::Tensor>& list) {
  std::vector<Outgoing> outgoing;
  for (const auto& [tensors, role] :
       {std::pair(&params, v1::ROLE_PARAMETER), std::pair(&buffers, v1::ROLE_BUFFER)}) {
    for (const Tensor& tensor : *tensors) {
      v1::Tensor& spec = *list.Add();
      RETURN_IF_ERROR(DescribeNew(tensor, role, spec));
      spec.set_device(ToMessage(device));
      outgoing.push_back({.index = static_cast<uint32_t>(outgoing.size()),
                          .values = tensor.values,
                          .wire = ToProto(DTypeOf(tensor.values))});
    }
  }
  for (const auto& [name, table] : tables) {
    ASSIGN_OR_RETURN(*list.Add(), SpecOf(name, table, device));
  }
  return outgoing;
}

ValuesCopy::ValuesCopy(Values& values) {
  values = std::visit(
      [this]<typename T>(std::span<const T> borrowed) -> Values {
        return std::span<const T>(
            elements_.emplace<std::vector<T>>(borrowed.begin(), borrowed.end()));
      },
      values);
}

void FrameFiller::Fill(Call& call, Repeated<v1::Slice>& slices) {
  while (!done()) {
    const Outgoing& tensor = rest_.front();
    const size_t fitting = ElementsFitting(tensor.wire, call.room());
    if (fitting == 0) return;
    const size_t count = std::min(fitting, CountOf(tensor.values) - offset_);

    v1::Slice& slice = *slices.Add();
    slice.set_index(tensor.index);
    slice.set_offset(tensor.offset + offset_);
    slice.set_count(count);
    slice.set_dtype(tensor.wire);
    slice.set_sets(tensor.sets);
    AddToFrame(tensor, offset_, count, call);

    offset_ += count;
    if (offset_ == CountOf(tensor.values)) {
      rest_ = rest_.subspan(1);
      offset_ = 0;
    }
  }
}

}  // namespace client
}  // namespace stepwell
