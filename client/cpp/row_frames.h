// Rows of tables, into frames and out of them. tensor.proto has the layout.

#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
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
  // `count` of the rows, from number `first`.
  RowSpan Part(size_t first, size_t count) const;
  // The size of one row, with its floats as float32.
  size_t RowBytes() const;

  // The table's position in the list that the call refers to, unless it has a `name`.
  uint32_t index = 0;
  std::string name;
  v1::Rows::Form form = v1::Rows::FORM_VALUES;
  uint32_t width = 0;
  std::span<const int64_t> ids;
  std::span<const int64_t> steps;  // In the forms that have them.
  std::span<const float> floats;
  v1::DType wire = v1::DTYPE_F32;
};

// Copies all of `rows` into the next frame of `call`, and describes them in `slice`.
void AddRowSlice(const RowSpan& rows, Call& call, v1::Slice& slice);

// Adds `rows` to the frame in the making, and writes each frame that fills up. The last is left in
// `frame` and `call`, for the caller to complete and write.
template <typename Frame>
absl::Status WriteRowFrames(const RowSpan& rows, Frame& frame, Call& call, absl::Time deadline) {
  // However much room a frame has, a slice stays within the protocol's limit.
  constexpr size_t kSliceBytes = size_t{1} << 20;
  size_t done = 0;
  do {
    if (call.room() < rows.RowBytes() && !frame.slices().empty()) {
      if (absl::Status written = call.Write(frame, deadline); !written.ok()) return written;
      frame.Clear();
    }
    const size_t fitting = std::min(call.room(), kSliceBytes) / rows.RowBytes();
    const size_t count = std::min(std::max<size_t>(fitting, 1), rows.ids.size() - done);
    AddRowSlice(rows.Part(done, count), call, *frame.add_slices());
    done += count;
  } while (done < rows.ids.size());
  return absl::OkStatus();
}

// Takes slices of rows out of frames. It trusts nothing that the server sends.
class RowDecoder {
 public:
  // The rows are valid until the next call.
  absl::StatusOr<RowSpan> Decode(const v1::Slice& slice, Payload& data);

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
