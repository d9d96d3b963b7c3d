#include "server/tables/row_initializer.h"
#include "proto/row_hash.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

namespace stepwell::server {
namespace {

std::vector<float> InitialRows(const char* name, uint64_t seed, int64_t rows, size_t dim) {
  v1::Tensor table;
  table.set_name(name);
  table.mutable_table()->mutable_init()->set_std(1);
  table.mutable_table()->mutable_init()->set_seed(seed);
  std::vector<float> values(rows * dim);
  for (int64_t row = 0; row < rows; ++row) {
    RowInitializer(table).Fill(row - 2, std::span(values).subspan(row * dim, dim));
  }
  return values;
}

TEST(RowHash, InitialValuesAreNormal) {
  std::vector<float> values = InitialRows("users", 0, 10'000, 21);
  std::ranges::sort(values);
  double distance = 0;  // Kolmogorov's.
  const auto count = static_cast<double>(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    const double expected = std::erfc(-values[i] / std::sqrt(2.0)) / 2;
    distance = std::max(distance, std::abs(expected - static_cast<double>(i) / count));
  }
  EXPECT_LT(distance, 1.63 / std::sqrt(count));  // The bound at 1%.
}

TEST(RowHash, TheSeedAndTheTableBothMatter) {
  EXPECT_NE(InitialRows("users", 0, 1, 4), InitialRows("users", 1, 1, 4));
  EXPECT_NE(InitialRows("users", 0, 1, 4), InitialRows("items", 0, 1, 4));
}

// Rows that were never touched are not stored, so a change here would change stored models.
TEST(RowHash, ItsBitsArePinned) {
  uint64_t hash = 0;
  for (const float value : InitialRows("users", 7, 100, 37)) {
    hash = hash * 1'000'003 + std::bit_cast<uint32_t>(value);
  }
  for (int64_t id = -50; id < 50; ++id) hash = hash * 1'000'003 + ShardOfRow(id, 3);
  EXPECT_EQ(hash, 941690848892298974U);
}

TEST(RowHash, ShardsBalanceForAnyStride) {
  for (const int64_t stride : {int64_t{1}, int64_t{3}, int64_t{-1024}, int64_t{1} << 40}) {
    std::vector<int> rows(3);
    for (int64_t i = 0; i < 30'000; ++i) ++rows[ShardOfRow(i * stride, rows.size())];
    EXPECT_THAT(rows,
                ::testing::Each(::testing::AllOf(::testing::Gt(9'700), ::testing::Lt(10'300))));
  }
}

}  // namespace
}  // namespace stepwell::server
