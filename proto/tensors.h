// Facts about a v1::Tensor. Those that count assume a shape that CheckedElementCount accepts.

#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "stepwell/v1/tensor.pb.h"
#include "tensor/dtype.h"

namespace stepwell {

// Whether `dtype` is the type of single numbers, and not of blocks, bytes or bits.
inline bool IsElementType(v1::DType dtype) {
  return dtype >= v1::DTYPE_F32 && dtype <= v1::DTYPE_I64;
}

// Whether it is one that published tensors are held as.
inline bool IsBits(v1::DType dtype) {
  return dtype >= v1::DTYPE_BITS8 && dtype <= v1::DTYPE_BITS64;
}

// `dtype` must be an element type, or bits.
inline DType FromProto(v1::DType dtype) { return static_cast<DType>(dtype); }
inline v1::DType ToProto(DType dtype) { return static_cast<v1::DType>(dtype); }

inline std::span<const uint64_t> ShapeOf(const v1::Tensor& tensor) {
  return {tensor.shape().data(), static_cast<size_t>(tensor.shape().size())};
}

uint64_t ElementCount(const v1::Tensor& tensor);
// Empty if the shape has more elements than any memory could hold.
std::optional<uint64_t> CheckedElementCount(const v1::Tensor& tensor);

// For a table: the floats in a row's values, and in those with its optimizer state.
inline uint32_t DimOf(const v1::Tensor& table) { return table.shape(1); }
uint32_t RecordWidth(const v1::Tensor& table);

// Whether rows in this form have the step that last touched each.
inline bool HasSteps(v1::Rows::Form form) {
  return form == v1::Rows::FORM_RECORDS || form == v1::Rows::FORM_SIGHTINGS;
}

// The floats in each of a table's rows, in a known form.
uint32_t WidthOf(const v1::Tensor& table, v1::Rows::Form form);

// A run of a flattened tensor's elements.
struct Part {
  uint64_t offset = 0;
  uint64_t count = 0;
};

// What `shard` holds of a tensor: all of it, unless it has cuts.
Part PartOf(const v1::Tensor& tensor, size_t shard);
inline Part OwnPart(const v1::Tensor& tensor) { return PartOf(tensor, tensor.shard()); }

// Whether the tensor's cuts, if it has any, cover it in order, fall between chunks, and include its
// own shard.
bool HasSoundCuts(const v1::Tensor& tensor);

// Whether one shard holds all of it.
bool IsUncut(const v1::Tensor& tensor);

// Clears the tensor's count of steps, its optimizer's kind and its scalars, which are valid only
// together with its optimizer state.
void ClearProgress(v1::Tensor& tensor);

// The size of its own part, as the server holds it.
uint64_t ByteCount(const v1::Tensor& tensor);

// For messages: `parameter "w"`, `buffer "mean"`, `table "users"`, `state "exp_avg" of "w"`.
std::string Describe(const v1::Tensor& tensor);

// Whether an attachment's contents travel in frames: it has some, and they are not in its `data`.
inline bool HasFramedContents(const v1::Attachment& attachment) {
  return attachment.size() > 0 && !attachment.has_data() && !attachment.digest_only();
}

// For messages: "[784, 256]".
std::string DescribeShape(const v1::Tensor& tensor);

}  // namespace stepwell
