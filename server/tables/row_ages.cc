#include "server/tables/row_ages.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "base/errors.h"

namespace stepwell::server {
namespace {

// Changing this changes which rows are evicted.
constexpr int64_t kBlocksOfEachSize = 32;

}  // namespace

int64_t RowAges::BlockSize(int64_t step) const {
  const uint64_t blocks = std::max<int64_t>(now_ - step, 0) / kBlocksOfEachSize;
  auto shift = static_cast<int>(std::bit_width(blocks));
  while (shift > 0 && (now_ >> shift) - (step >> shift) < kBlocksOfEachSize) --shift;
  return int64_t{1} << shift;
}

std::vector<uint32_t>& RowAges::EraOf(int64_t step) {
  const int64_t first =
      step < lifetime_.end ? lifetime_.first : std::max(step & -BlockSize(step), lifetime_.end);
  return eras_.try_emplace(first, kBins).first->second;
}

int64_t RowAges::EndOfEra(int64_t step) const {
  return step < lifetime_.end ? lifetime_.end : (step | (BlockSize(step) - 1)) + 1;
}

template <typename Counts>
void RowAges::AddEra(int64_t first, const Counts& counts) {
  if (first < lifetime_.first || EndOfEra(first) <= lifetime_.oldest) return;
  const int evicted = first < lifetime_.end ? static_cast<int>(lifetime_.bins) : 0;
  const uint64_t rows = std::accumulate(counts.begin() + evicted, counts.end(), uint64_t{0});
  if (rows == 0) return;
  const auto era = EraOf(first).begin() + evicted;
  std::transform(counts.begin() + evicted, counts.end(), era, era, std::plus<>());
  rows_ += rows;
}

RowAges RowAges::At(int64_t now, const Lifetime& lifetime) const {
  RowAges later(now, lifetime);
  for (const auto& [first, counts] : eras_) later.AddEra(first, counts);
  return later;
}

void RowAges::Add(int64_t id, int64_t touched) {
  if (!lifetime_.Keeps(id, touched)) return;
  ++EraOf(touched)[BinOfRow(id)];
  ++rows_;
}

void RowAges::Remove(int64_t id, int64_t touched) {
  if (!lifetime_.Keeps(id, touched)) return;
  --EraOf(touched)[BinOfRow(id)];
  --rows_;
}

void RowAges::Save(stored::TableState& state, uint64_t rows) const {
  uint64_t saved = 0;
  for (auto era = eras_.begin(); era != eras_.end() && saved < rows; ++era) {
    stored::TableState::Era& out = *state.add_eras();
    out.set_first(era->first);
    out.mutable_rows()->Add(era->second.begin(), era->second.end());
    saved = std::accumulate(era->second.begin(), era->second.end(), saved);
  }
}

absl::Status RowAges::Merge(const stored::TableState& state) {
  for (const stored::TableState::Era& era : state.eras()) {
    if (era.rows_size() != kBins || era.first() < 0 || era.first() > kLatestStep) {
      return StateLost("the counts of its rows are malformed");
    }
    AddEra(era.first(), era.rows());
  }
  return absl::OkStatus();
}

void RowAges::Evict(uint64_t rows, v1::Table::Cutoff& cutoff) const {
  uint64_t evicted = 0;
  for (auto era = eras_.begin(); era != eras_.end() && evicted < rows; ++era) {
    uint32_t bins = 0;
    while (bins < kBins && evicted < rows) evicted += era->second[bins++];
    cutoff.set_first(era->first);
    cutoff.set_end(EndOfEra(era->first));
    cutoff.set_bins(bins);
  }
}

}  // namespace stepwell::server
