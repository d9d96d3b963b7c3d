#include "client/cpp/row_frames.h"

#include "proto/frame_codec.h"
#include "proto/read_elements.h"
#include "proto/tensors.h"
#include "tensor/casts.h"

namespace stepwell {
inline namespace client {
namespace {

size_t IntegerBytesOf(v1::Rows::Form form) { return (HasSteps(form) ? 2 : 1) * sizeof(int64_t); }

}  // namespace

RowSpan RowSpan::Part(size_t first, size_t count) const {
  RowSpan part = *this;
  part.ids = ids.subspan(first, count);
  if (HasSteps(form)) part.steps = steps.subspan(first, count);
  part.floats = floats.subspan(first * width, count * width);
  return part;
}

size_t RowSpan::RowBytes() const { return IntegerBytesOf(form) + width * sizeof(float); }

void AddRowSlice(const RowSpan& rows, Call& call, v1::Slice& slice) {
  slice.set_index(rows.index);
  slice.set_name(rows.name);
  slice.set_count(rows.ids.size());
  slice.set_dtype(rows.wire);
  slice.mutable_rows()->set_form(rows.form);
  slice.mutable_rows()->set_width(rows.width);
  if (rows.ids.empty()) return;

  const DType dtype = FromProto(rows.wire);
  std::span<std::byte> out = call.Extend(rows.ids.size_bytes() + rows.steps.size_bytes() +
                                         rows.floats.size() * ElementBytes(dtype));
  for (const auto integers : {std::as_bytes(rows.ids), std::as_bytes(rows.steps)}) {
    std::copy_n(integers.data(), integers.size(), out.data());
    out = out.subspan(integers.size());
  }
  if (!rows.floats.empty()) EncodeFloats(rows.floats, dtype, out);
}

absl::StatusOr<RowSpan> RowDecoder::Decode(const v1::Slice& slice, Payload& data) {
  const v1::Rows::Form form = slice.rows().form();
  if (!slice.has_rows() || !v1::Rows::Form_IsValid(form) || !IsElementType(slice.dtype()) ||
      slice.dtype() == v1::DTYPE_I64) {
    return BrokenProtocol("a slice of a table has no rows, or has the wrong type");
  }
  const DType dtype = FromProto(slice.dtype());
  const uint32_t width = slice.rows().width();
  if (slice.count() > data.size() / (IntegerBytesOf(form) + width * ElementBytes(dtype))) {
    return BrokenProtocol("a frame has less data than slices");
  }
  ids_.resize(slice.count());
  steps_.resize(HasSteps(form) ? slice.count() : 0);
  floats_.resize(slice.count() * width);
  data.Read(std::as_writable_bytes(std::span(ids_)));
  data.Read(std::as_writable_bytes(std::span(steps_)));
  ReadElements(data, dtype, std::as_writable_bytes(std::span(floats_)));
  return RowSpan{.index = slice.index(),
                 .form = form,
                 .width = width,
                 .ids = ids_,
                 .steps = steps_,
                 .floats = floats_};
}

bool HasTableShape(const v1::Tensor& table) {
  if (table.shape_size() != 2 || table.shape(0) != 0) return false;
  constexpr uint64_t kWidest = kFrameBytes / sizeof(float) / 2;
  uint64_t width = table.shape(1);
  if (width == 0 || width > kWidest) return false;
  for (const v1::Table::Slot& slot : table.table().slots()) width += slot.width();
  return width <= kWidest;
}

}  // namespace client
}  // namespace stepwell
