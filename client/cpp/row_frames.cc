#include "client/cpp/row_frames.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/status_macros.h"
#include "proto/frame_codec.h"
#include "proto/read_elements.h"
#include "proto/tensors.h"
#include "tensor/casts.h"

namespace stepwell {
inline namespace client {
namespace {

// However much room a frame has, a slice stays within the protocol's limit.
constexpr size_t kSliceBytes = size_t{1} << 20;

size_t IntegerBytesOf(v1::Rows::Form form) { return (HasSteps(form) ? 2 : 1) * sizeof(int64_t); }

// What a slice takes for each id, and for each row or bag, with floats as float32.
size_t BytesPerId(const RowSpan& rows) {
  return IntegerBytesOf(rows.form) + (rows.weights.empty() ? 0 : sizeof(float));
}

size_t BytesPerRow(const RowSpan& rows) {
  return (rows.form == v1::Rows::FORM_BAGS ? sizeof(uint32_t) : 0) + rows.width * sizeof(float);
}

// Adds `count` runs of `length` floats each, which `run` returns by their number.
template <typename Run>
void AddFloats(size_t count, size_t length, v1::DType wire, Call& call, Run run) {
  const size_t bytes = length * ElementBytes(FromProto(wire));
  if (bytes == 0) return;
  const std::span<std::byte> out = call.Extend(count * bytes);
  for (size_t at = 0; at < count; ++at) {
    EncodeFloats(run(at), FromProto(wire), out.subspan(at * bytes, bytes));
  }
}

}  // namespace

size_t RowSpan::RowBytes() const { return BytesPerId(*this) + BytesPerRow(*this); }

size_t RowSpan::MostBytes() const {
  const size_t rows = form == v1::Rows::FORM_BAGS ? std::min(count(), offsets.size()) : count();
  return count() * BytesPerId(*this) + rows * BytesPerRow(*this);
}

void RowSlicer::AddSlice(Call& call, v1::Slice& slice) {
  slice.set_index(rows_.index);
  slice.set_name(rows_.name);
  slice.set_dtype(rows_.wire);
  slice.mutable_rows()->set_form(rows_.form);
  slice.mutable_rows()->set_width(rows_.width);
  if (done()) return;
  const size_t room = std::max(std::min(call.room(), kSliceBytes), rows_.RowBytes());
  if (rows_.form == v1::Rows::FORM_BAGS) {
    AddBags(room, call, slice);
  } else {
    AddRows(room, call, slice);
  }
}

template <typename To, typename From>
void RowSlicer::AddColumn(std::span<const From> column, size_t count, Call& call) const {
  std::byte* const out = call.Extend(count * sizeof(To)).data();
  for (size_t at = 0; at < count; ++at) {
    const auto element = static_cast<To>(column[rows_.PlaceOf(sent_ + at)]);
    std::memcpy(out + at * sizeof(To), &element, sizeof(To));
  }
}

void RowSlicer::AddRows(size_t room, Call& call, v1::Slice& slice) {
  const size_t count = std::min(room / rows_.RowBytes(), rows_.count() - sent_);
  slice.set_count(count);
  AddColumn<int64_t>(rows_.ids, count, call);
  if (HasSteps(rows_.form)) AddColumn<int64_t>(rows_.steps, count, call);
  const size_t run = rows_.picks ? 1 : count;
  AddFloats(count / run, run * rows_.width, rows_.wire, call, [&](size_t at) {
    return rows_.floats.subspan(rows_.PlaceOf(sent_ + at) * rows_.width, run * rows_.width);
  });
  sent_ += count;
}

void RowSlicer::AddBags(size_t room, Call& call, v1::Slice& slice) {
  std::vector<size_t> bags;
  std::vector<uint32_t> ends;
  uint32_t count = 0;
  uint64_t id_bits = 0;
  for (size_t bytes = 0; sent_ + count < rows_.count();) {
    const size_t place = rows_.PlaceOf(sent_ + count);
    while (bag_ + 1 < rows_.offsets.size() && std::cmp_less_equal(rows_.offsets[bag_ + 1], place)) {
      ++bag_;
    }
    const bool starts_bag = bags.empty() || bags.back() != bag_;
    bytes += BytesPerId(rows_) + (starts_bag ? BytesPerRow(rows_) : 0);
    if (bytes > room) break;
    if (starts_bag) {
      bags.push_back(bag_);
      ends.emplace_back();
    }
    ends.back() = ++count;
    id_bits |= static_cast<uint64_t>(rows_.ids[place]);
  }

  v1::Rows& layout = *slice.mutable_rows();
  slice.set_count(bags.size());
  layout.set_ids(count);
  layout.set_narrow_ids(std::in_range<uint32_t>(id_bits));
  layout.set_weighted(!rows_.weights.empty());
  std::ranges::copy(std::as_bytes(std::span(ends)),
                    call.Extend(std::span(ends).size_bytes()).data());
  if (layout.narrow_ids()) {
    AddColumn<uint32_t>(rows_.ids, count, call);
  } else {
    AddColumn<int64_t>(rows_.ids, count, call);
  }
  if (layout.weighted()) AddColumn<float>(rows_.weights, count, call);
  AddFloats(bags.size(), rows_.width, rows_.wire, call,
            [&](size_t at) { return rows_.FloatsOf(bags[at]); });
  sent_ += count;
}

absl::StatusOr<RowSpan> RowDecoder::Decode(const v1::Slice& slice, Payload& data) {
  ASSIGN_OR_RETURN(RowSpan rows, DecodeIds(slice, data));
  floats_.resize(rows.ids.size() * rows.width);
  ReadElements(data, FromProto(rows.wire), std::as_writable_bytes(std::span(floats_)));
  rows.floats = floats_;
  rows.wire = v1::DTYPE_F32;
  return rows;
}

absl::StatusOr<RowSpan> RowDecoder::DecodeIds(const v1::Slice& slice, Payload& data) {
  const v1::Rows::Form form = slice.rows().form();
  if (!slice.has_rows() || !v1::Rows::Form_IsValid(form) || form == v1::Rows::FORM_BAGS ||
      !IsElementType(slice.dtype()) || slice.dtype() == v1::DTYPE_I64) {
    return BrokenProtocol("a slice of a table has no rows, or has the wrong type");
  }
  const DType dtype = FromProto(slice.dtype());
  const uint32_t width = slice.rows().width();
  if (slice.count() > data.size() / (IntegerBytesOf(form) + width * ElementBytes(dtype))) {
    return BrokenProtocol("a frame has less data than slices");
  }
  ids_.resize(slice.count());
  steps_.resize(HasSteps(form) ? slice.count() : 0);
  data.Read(std::as_writable_bytes(std::span(ids_)));
  data.Read(std::as_writable_bytes(std::span(steps_)));
  return RowSpan{.index = slice.index(),
                 .form = form,
                 .width = width,
                 .ids = ids_,
                 .steps = steps_,
                 .wire = slice.dtype()};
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
