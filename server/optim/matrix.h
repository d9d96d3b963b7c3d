// Matrix products whose bits are the same on every CPU and with any number of threads. Each element
// is one chain of fused multiply-adds, in the order of the inner dimension.

#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "server/optim/whole_tensor.h"

namespace stepwell::optim {

struct MatrixView {
  const float* data;
  size_t rows;
  size_t columns;
  size_t row_stride;
  size_t column_stride;

  const float& at(size_t row, size_t column) const {
    return data[row * row_stride + column * column_stride];
  }
  MatrixView transposed() const { return {data, columns, rows, column_stride, row_stride}; }
};

// Row-major. Its values start unset.
class Matrix {
 public:
  Matrix(size_t rows, size_t columns)
      : rows_(rows),
        columns_(columns),
        values_(std::make_unique_for_overwrite<Floats>(rows * columns)) {}

  size_t rows() const { return rows_; }
  size_t columns() const { return columns_; }
  std::span<float> values() { return {values_.get(), rows_ * columns_}; }
  float& at(size_t row, size_t column) { return values_[row * columns_ + column]; }

  MatrixView view() const { return {values_.get(), rows_, columns_, columns_, 1}; }
  MatrixView transposed() const { return view().transposed(); }

 private:
  using Floats = float[];  // NOLINT(modernize-avoid-c-arrays): a vector would clear them.

  size_t rows_;
  size_t columns_;
  std::unique_ptr<Floats> values_;
};

// product = left * right. None is empty, and `product` is neither of the others.
void Multiply(MatrixView left, MatrixView right, Matrix& product, ForEachIndex for_each);

// The bits of Multiply(left, left.transposed(), ...), in about half the time.
void MultiplyByTranspose(MatrixView left, Matrix& product, ForEachIndex for_each);

}  // namespace stepwell::optim
