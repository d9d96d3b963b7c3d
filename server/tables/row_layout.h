#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "stepwell/v1/tensor.pb.h"
#include "tensor/casts.h"

namespace stepwell::server {

// How a row's floats lie after the head of its record: in columns, each of its own type. Immutable.
class RowLayout {
 public:
  // The values, or one slot of optimizer state.
  struct Column {
    // `row` is the start of all the columns, and `floats` has this one's width.
    void Read(const std::byte* row, float* floats) const {
      if (dtype != DType::kF32)
        return DecodeFloats({row + offset, bytes()}, dtype, {floats, width});
      std::memcpy(floats, row + offset, width * sizeof(float));
    }
    // Rounds to nearest.
    void Write(const float* floats, std::byte* row) const {
      if (dtype != DType::kF32)
        return EncodeFloats({floats, width}, dtype, {row + offset, bytes()});
      std::memcpy(row + offset, floats, width * sizeof(float));
    }
    size_t bytes() const { return width * ElementBytes(dtype); }

    uint32_t width = 0;
    DType dtype = DType::kF32;
    size_t offset = 0;
  };

  // Of a table's rows in `form`.
  RowLayout(const v1::Tensor& table, v1::Rows::Form form);

  std::span<const Column> columns() const { return columns_; }
  // With padding, up to a multiple of 8.
  size_t bytes() const { return bytes_; }
  bool narrow() const { return !columns_.empty() && columns_.front().dtype != DType::kF32; }

  // These take as many columns as `floats` has room for.
  void Read(const std::byte* row, std::span<float> floats) const;
  void Write(std::span<const float> floats, std::byte* row) const;

  // Whether all of `floats`, which are finite, stay so when they are written.
  bool CanHold(std::span<const float> floats) const;

 private:
  std::vector<Column> columns_;
  size_t bytes_ = 0;
};

}  // namespace stepwell::server
