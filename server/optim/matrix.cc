// A blocked matrix product. A thread takes a block of the product, copies the parts of the factors
// that it needs so that they are contiguous and in cache, and keeps a tile of the block in
// registers.

#include "server/optim/matrix.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "base/check.h"
#include "tensor/simd_targets.h"

#define HWY_TARGET_INCLUDE "server/optim/matrix.cc"
#include "hwy/aligned_allocator.h"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

#ifndef STEPWELL_OPTIM_MATRIX_BLOCK_
#define STEPWELL_OPTIM_MATRIX_BLOCK_
namespace stepwell::optim {
namespace {

constexpr size_t kBlockRows = 384;
constexpr size_t kBlockColumns = 256;
// How much of the inner dimension is copied at a time.
constexpr size_t kBlockDepth = 256;

struct Block {
  size_t row;
  size_t column;
  bool upper_only;  // What lies below the diagonal may be left unset.
};

}  // namespace
}  // namespace stepwell::optim
#endif

HWY_BEFORE_NAMESPACE();
namespace stepwell::optim::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using D = hn::ScalableTag<float>;
using Vector = hn::Vec<D>;

constexpr size_t kLanes = hn::MaxLanes(D());
// A tile takes three quarters of the registers.
constexpr size_t kTileRows = 6;
constexpr size_t kTileVectors = HWY_TARGET == HWY_AVX2 ? 2 : 4;
constexpr size_t kTileColumns = kTileVectors * kLanes;

// A fused multiply-add. Highway's MulAdd rounds twice on a target that has no such instruction.
HWY_INLINE Vector Fused(Vector a, Vector b, Vector sum) {
#if HWY_TARGET == HWY_SCALAR
  return Vector(std::fma(a.raw, b.raw, sum.raw));
#elif HWY_TARGET == HWY_EMU128
  for (size_t i = 0; i < kLanes; ++i) sum.raw[i] = std::fma(a.raw[i], b.raw[i], sum.raw[i]);
  return sum;
#else
  return hn::MulAdd(a, b, sum);
#endif
}

// Copies `depth` rows of `kWidth` columns from (row, column) on, with zeros past the last column.
template <size_t kWidth>
HWY_INLINE void Pack(const MatrixView& from, size_t row, size_t column, size_t depth,
                     float* HWY_RESTRICT to) {
  const size_t width = std::min(kWidth, from.columns - column);
  if (width == kWidth && from.column_stride == 1) {
    for (size_t k = 0; k < depth; ++k) {
      __builtin_memcpy(to + k * kWidth, &from.at(row + k, column), kWidth * sizeof(float));
    }
    return;
  }
  if (width < kWidth) std::fill_n(to, depth * kWidth, 0.0F);
  // A cache line of each column at a time, since the columns may all compete for one cache set.
  constexpr size_t kLine = 16;
  for (size_t first = 0; first < depth; first += kLine) {
    const size_t count = std::min(kLine, depth - first);
    for (size_t j = 0; j < width; ++j) {
      const float* source = &from.at(row + first, column + j);
      for (size_t k = 0; k < count; ++k) to[(first + k) * kWidth + j] = source[k * from.row_stride];
    }
  }
}

// Adds the product of two packed panels to a whole `tile`, or to zero if this is its `first`.
HWY_NOINLINE void AddToTile(const float* left, const float* right, size_t depth, bool first,
                            float* tile, size_t stride) {
  // The constructor of a std::array would not be compiled for this target.
  Vector sums[kTileRows][kTileVectors];  // NOLINT(modernize-avoid-c-arrays)
#pragma GCC unroll 32
  for (size_t n = 0; n < kTileRows * kTileVectors; ++n) {
    const size_t i = n / kTileVectors;
    const size_t j = n % kTileVectors;
    sums[i][j] = first ? hn::Zero(D()) : hn::LoadU(D(), tile + i * stride + j * kLanes);
  }
  for (size_t k = 0; k < depth; ++k, left += kTileRows, right += kTileColumns) {
#pragma GCC unroll 32
    for (size_t n = 0; n < kTileRows * kTileVectors; ++n) {
      const size_t i = n / kTileVectors;
      const size_t j = n % kTileVectors;
      sums[i][j] = Fused(hn::Set(D(), left[i]), hn::Load(D(), right + j * kLanes), sums[i][j]);
    }
  }
#pragma GCC unroll 32
  for (size_t n = 0; n < kTileRows * kTileVectors; ++n) {
    const size_t i = n / kTileVectors;
    const size_t j = n % kTileVectors;
    hn::StoreU(sums[i][j], D(), tile + i * stride + j * kLanes);
  }
}

// The same for the tile at (row, column), which may reach past the edges of `product`.
HWY_INLINE void AddToProduct(const float* left, const float* right, size_t depth, bool first,
                             Matrix& product, size_t row, size_t column) {
  const size_t rows = std::min(kTileRows, product.rows() - row);
  const size_t columns = std::min(kTileColumns, product.columns() - column);
  if (rows == kTileRows && columns == kTileColumns) {
    AddToTile(left, right, depth, first, &product.at(row, column), product.columns());
    return;
  }
  std::array<float, kTileRows * kTileColumns> tile{};
  for (size_t i = 0; i < rows && !first; ++i) {
    std::copy_n(&product.at(row + i, column), columns, &tile[i * kTileColumns]);
  }
  AddToTile(left, right, depth, first, tile.data(), kTileColumns);
  for (size_t i = 0; i < rows; ++i) {
    std::copy_n(&tile[i * kTileColumns], columns, &product.at(row + i, column));
  }
}

void MultiplyBlock(const MatrixView& left, const MatrixView& right, const Block& block,
                   Matrix& product) {
  const size_t row_end = std::min(block.row + kBlockRows, product.rows());
  const size_t column_end = std::min(block.column + kBlockColumns, product.columns());
  const auto right_panels = hwy::AllocateAligned<float>(kBlockDepth * kBlockColumns);
  std::array<float, kBlockDepth * kTileRows> left_panel;
  for (size_t k = 0; k < left.columns; k += kBlockDepth) {
    const size_t depth = std::min(kBlockDepth, left.columns - k);
    const auto right_panel = [&](size_t column) {
      return &right_panels[(column - block.column) * depth];
    };
    for (size_t column = block.column; column < column_end; column += kTileColumns) {
      Pack<kTileColumns>(right, k, column, depth, right_panel(column));
    }
    for (size_t row = block.row; row < row_end; row += kTileRows) {
      if (block.upper_only && row >= column_end) break;
      Pack<kTileRows>(left.transposed(), k, row, depth, left_panel.data());
      for (size_t column = block.column; column < column_end; column += kTileColumns) {
        if (block.upper_only && row >= column + kTileColumns) continue;
        AddToProduct(left_panel.data(), right_panel(column), depth, k == 0, product, row, column);
      }
    }
  }
}

}  // namespace
}  // namespace stepwell::optim::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace stepwell::optim {

HWY_EXPORT(MultiplyBlock);

namespace {

void MultiplyBlocks(MatrixView left, MatrixView right, bool upper_only, Matrix& product,
                    ForEachIndex for_each) {
  STEPWELL_CHECK(left.columns == right.rows && left.rows == product.rows() &&
                 right.columns == product.columns());
  std::vector<Block> blocks;
  for (size_t row = 0; row < product.rows(); row += kBlockRows) {
    for (size_t column = 0; column < product.columns(); column += kBlockColumns) {
      if (!upper_only || row < column + kBlockColumns) blocks.push_back({row, column, upper_only});
    }
  }
  // About this many multiply-adds take as long as one element of a loop that waits for memory.
  constexpr uint64_t kTermsPerElement = 32;
  const uint64_t terms = product.values().size() * left.columns;
  for_each(blocks.size(), terms / kTermsPerElement, [&](size_t index) {
    HWY_DYNAMIC_DISPATCH(MultiplyBlock)(left, right, blocks[index], product);
  });
}

}  // namespace

void Multiply(MatrixView left, MatrixView right, Matrix& product, ForEachIndex for_each) {
  MultiplyBlocks(left, right, /*upper_only=*/false, product, for_each);
}

void MultiplyByTranspose(MatrixView left, Matrix& product, ForEachIndex for_each) {
  MultiplyBlocks(left, left.transposed(), /*upper_only=*/true, product, for_each);
  constexpr size_t kBand = 16;  // Rows that are mirrored together: a cache line of each column.
  const size_t side = product.rows();
  for_each((side + kBand - 1) / kBand, side * side, [&](size_t band) {
    const size_t end = std::min(side, (band + 1) * kBand);
    for (size_t j = 0; j < end; ++j) {
      for (size_t i = std::max(band * kBand, j + 1); i < end; ++i)
        product.at(i, j) = product.at(j, i);
    }
  });
}

}  // namespace stepwell::optim
#endif  // HWY_ONCE
