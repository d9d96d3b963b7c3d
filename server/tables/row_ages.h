#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "absl/status/statusor.h"
#include "server/tables/lifetime.h"
#include "stepwell/stored/records.pb.h"

namespace stepwell::server {

// Counts a bounded table's rows by age, so that the oldest can be evicted without being found.
//
// Rows are evicted in the order of their era, and then of their bin. An era is a run of steps: the
// widest aligned block of 2^k that is at least 32 such blocks before the present one, or else a
// single step. So there are a few hundred at most. The era in which eviction has stopped keeps its
// bounds. None of this depends on where rows are, and the counts of all shards add up.
//
// A row that expires is counted until all of its era has. Not thread-safe.
class RowAges {
 public:
  // With no rows.
  RowAges(int64_t now, const Lifetime& lifetime) : now_(now), lifetime_(lifetime) {}

  // The counts at the same or a later step, less the rows that `lifetime` has evicted.
  RowAges At(int64_t now, const Lifetime& lifetime) const;

  // These ignore a row that is not live.
  void Add(int64_t id, int64_t touched);
  void Remove(int64_t id, int64_t touched);

  uint64_t rows() const { return rows_; }

  // Adds its eras to `state`, oldest first, until they have `rows` between them.
  void Save(stored::TableState& state, uint64_t rows = UINT64_MAX) const;
  // Adds the counts in `state`. StateLost if they are malformed.
  absl::Status Merge(const stored::TableState& state);

  // Moves `cutoff` on until it evicts at least `rows`, which is not 0.
  void Evict(uint64_t rows, v1::Table::Cutoff& cutoff) const;

 private:
  int64_t BlockSize(int64_t step) const;
  // The counts of the era that has `step`, by bin.
  std::vector<uint32_t>& EraOf(int64_t step);
  int64_t EndOfEra(int64_t step) const;
  template <typename Counts>
  void AddEra(int64_t first, const Counts& counts);

  int64_t now_;
  Lifetime lifetime_;
  std::map<int64_t, std::vector<uint32_t>> eras_;  // By their first step.
  uint64_t rows_ = 0;
};

}  // namespace stepwell::server
