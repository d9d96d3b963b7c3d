// Eviction by counts of ages, against a plain map of when each row was touched.

#include "server/tables/row_ages.h"

#include <gtest/gtest.h>

#include <map>
#include <random>

#include "tests/support/status_matchers.h"

namespace stepwell::server {
namespace {

// A bounded table's ids, on some shards.
class BoundedTable {
 public:
  BoundedTable(size_t shards, uint64_t bound) : ages_(shards, RowAges(0, {})), bound_(bound) {}

  void Step(const std::vector<int64_t>& ids) {
    ++now_;
    for (RowAges& ages : ages_) ages = ages.At(now_, lifetime());
    for (const int64_t id : ids) {
      RowAges& ages = ages_[ShardOfRow(id, ages_.size())];
      if (touched.contains(id)) ages.Remove(id, touched[id]);
      ages.Add(id, touched[id] = lifetime().Surviving(id, now_));
    }
    ASSERT_EQ(rows(), touched.size());
    if (rows() <= bound_) return;

    const uint64_t excess = rows() - bound_;
    RowAges oldest(now_, lifetime());
    for (const RowAges& ages : ages_) {
      stored::TableState state;
      ages.Save(state, excess);
      ASSERT_OK(oldest.Merge(state));
    }
    oldest.Evict(excess, cutoff_);
    std::erase_if(touched,
                  [&](const auto& row) { return !lifetime().Keeps(row.first, row.second); });
  }

  std::map<int64_t, int64_t> touched;

 private:
  Lifetime lifetime() const { return Lifetime::At(now_, 0, cutoff_); }

  uint64_t rows() const {
    uint64_t rows = 0;
    for (const RowAges& ages : ages_) rows += ages.rows();
    return rows;
  }

  std::vector<RowAges> ages_;
  const uint64_t bound_;
  int64_t now_ = 0;
  v1::Table::Cutoff cutoff_;
};

TEST(RowAges, ABoundIsKeptCloselyAndEvictsTheSameRowsOnAnyNumberOfShards) {
  constexpr uint64_t kBound = 2000;
  BoundedTable alone(1, kBound);
  BoundedTable sharded(3, kBound);
  std::mt19937 random(1);
  for (int step = 1; step <= 1000; ++step) {
    std::vector<int64_t> ids(step == 700 ? 3 * kBound : random() % 20);
    for (int64_t& id : ids) id = static_cast<int64_t>(random() % 20'000);
    alone.Step(ids);
    sharded.Step(ids);
    ASSERT_EQ(alone.touched, sharded.touched);
    ASSERT_LE(alone.touched.size(), kBound);
    ASSERT_GE(alone.touched.size(), step < 400 ? 0 : kBound * 98 / 100) << step;
  }
}

TEST(RowAges, RowsAreEvictedInAboutTheOrderOfTheirAges) {
  BoundedTable table(1, 1000);
  for (int64_t id = 1; id <= 3000; ++id) table.Step({id});
  // An era is at most a 32nd of its age long.
  EXPECT_GT(table.touched.begin()->first, 2000 - 1000 / 16);
  for (int64_t id = 2000 + 1000 / 16; id <= 3000; ++id)
    ASSERT_TRUE(table.touched.contains(id)) << id;
}

TEST(RowAges, MalformedCountsAreRefused) {
  stored::TableState state;
  state.add_eras()->add_rows(1);
  EXPECT_THAT(RowAges(0, {}).Merge(state),
              testing::FailsWith(absl::StatusCode::kDataLoss, "malformed"));
}

}  // namespace
}  // namespace stepwell::server
