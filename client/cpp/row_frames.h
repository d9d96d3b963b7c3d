// Rows of tables, into frames and out of them. tensor.proto has the layout.

#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/call.h"
#include "proto/tensors.h"
#include "stepwell/v1/tensor.pb.h"

namespace stepwell {
inline namespace client {

// Some rows of one table, borrowed.
struct RowSpan {
  // How many of the ids are to be sent, and the position in `ids` of each that is.
  size_t count() const { return picks ? picks->size() : ids.size(); }
  size_t PlaceOf(size_t sent) const { return picks ? (*picks)[sent] : sent; }
  // The floats of one row, or of one bag.
  std::span<const float> FloatsOf(size_t row) const { return floats.subspan(row * width, width); }
  // The size of one row, or of a bag with one id, with its floats as float32.
  size_t RowBytes() const;
  // An upper bound on the size of what is to be sent.
  size_t MostBytes() const;

  // The table's position in the list that the call refers to, unless it has a `name`.
  uint32_t index = 0;
  std::string name;
  v1::Rows::Form form = v1::Rows::FORM_VALUES;
  uint32_t width = 0;
  std::span<const int64_t> ids;
  std::span<const int64_t> steps;  // In the forms that have them.
  std::span<const float> floats;
  v1::DType wire = v1::DTYPE_F32;
  // In FORM_BAGS, as in Rows.
  std::span<const int64_t> offsets;
  std::span<const float> weights;
  // If set, only the ids at these places are sent. They rise. Not in a form that has steps.
  std::optional<std::span<const size_t>> picks;
};

// Copies rows into frames, one slice after another.
class RowSlicer {
 public:
  // `rows` must outlive it.
  explicit RowSlicer(const RowSpan& rows) : rows_(rows) {}

  // Adds as many of the next rows to the frame of `call` as it has room for, and at least one if
  // any is left. A bag that does not fit goes on in the next slice, and one with no ids is left
  // out.
  void AddSlice(Call& call, v1::Slice& slice);

  bool done() const { return sent_ == rows_.count(); }

 private:
  void AddRows(size_t room, Call& call, v1::Slice& slice);
  void AddBags(size_t room, Call& call, v1::Slice& slice);
  // Adds the next `count` elements of `column` that are to be sent, as `To`.
  template <typename To, typename From>
  void AddColumn(std::span<const From> column, size_t count, Call& call) const;

  const RowSpan& rows_;
  size_t sent_ = 0;
  size_t bag_ = 0;  // The bag of the last id that was sent.
};

// Adds `rows` to the frame in the making, and writes each frame that fills up. The last is left in
// `frame` and `call`, for the caller to complete and write.
template <typename Frame>
absl::Status WriteRowFrames(const RowSpan& rows, Frame& frame, Call& call, absl::Time deadline) {
  RowSlicer slicer(rows);
  do {
    if (call.room() < rows.RowBytes() && !frame.slices().empty()) {
      if (absl::Status written = call.Write(frame, deadline); !written.ok()) return written;
      frame.Clear();
    }
    slicer.AddSlice(call, *frame.add_slices());
  } while (!slicer.done());
  return absl::OkStatus();
}

// Takes slices of rows out of frames. It trusts nothing that the server sends.
class RowDecoder {
 public:
  // The rows are valid until the next call.
  absl::StatusOr<RowSpan> Decode(const v1::Slice& slice, Payload& data);
  // The same, but their floats are left in `data`, as the result's `wire`, for the caller to read.
  absl::StatusOr<RowSpan> DecodeIds(const v1::Slice& slice, Payload& data);

 private:
  std::vector<int64_t> ids_;
  std::vector<int64_t> steps_;
  std::vector<float> floats_;
};

inline bool IsTableSpec(const v1::Tensor& tensor) { return tensor.role() == v1::ROLE_TABLE; }

// Whether the shape is [0, dim], and a row with its state fits in a frame.
bool HasTableShape(const v1::Tensor& table);

}  // namespace client
}  // namespace stepwell
