#include "server/partition/fold_rows.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "base/copy.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "proto/tensors.h"
#include "server/optim/gradient_kernels.h"
#include "server/partition/limits.h"
#include "server/tables/row_hash.h"
#include "server/tables/shortages.h"

namespace stepwell::server {
namespace {

constexpr size_t kLookAhead = 8;

// One table's share of the work.
class TableFold {
 public:
  TableFold(Device& device, const RowBatch::Shape& shape, size_t expected_rows)
      : writer_(device, shape) {
    sums_.reserve(expected_rows);
  }

  void Add(const RowBatch& batch, float share) {
    for (size_t i = 0; i < batch.size(); ++i) {
      if (i + kLookAhead < batch.size()) sums_.prefetch(batch.ids()[i + kLookAhead]);
      const std::span<const float> gradient = batch.row(i);
      float*& sum = sums_[batch.ids()[i]];
      if (sum != nullptr) {
        optim::AddScaled({sum, gradient.size()}, gradient, share);
        continue;
      }
      sum = writer_.Append(batch.ids()[i]).data();
      CopyBlock(gradient, sum);
      if (share != 1) optim::Scale({sum, gradient.size()}, share);
    }
  }

  uint64_t bytes() const { return writer_.bytes(); }

  absl::Status Finish(const v1::Tensor& table, FoldedRows& folded) {
    const size_t first = folded.batches.size();
    writer_.Finish(folded.batches);
    double& total = folded.sums_of_squares.emplace_back(0);
    for (const RowBatch& batch : std::span(folded.batches).subspan(first)) {
      const double sum = optim::SumOfSquares(batch.floats());
      total += sum;
      // Unlike a mean, a sum can be larger than any of its terms.
      const auto overflows = [](float value) { return !std::isfinite(value * value); };
      if (!(sum <= std::numeric_limits<float>::max()) &&
          std::ranges::any_of(batch.floats(), overflows)) {
        return NonFinite("the gradients of a row of ", Describe(table), " add up to a value whose ",
                         "square overflows float32; lower the learning rate or the loss scale");
      }
    }
    return absl::OkStatus();
  }

 private:
  RowBatchWriter writer_;
  absl::flat_hash_map<int64_t, float*> sums_;
};

}  // namespace

absl::StatusOr<FoldedRows> FoldRows(const TensorList& tensors,
                                    std::span<const Contribution> contributions,
                                    Workspace& workspace) {
  FoldedRows folded{.memory = MemoryBudget::Reservation(workspace.budget)};
  double total_weight = 0;
  for (const Contribution& each : contributions) total_weight += each.counts ? each.weight : 0;

  std::map<uint32_t, TableFold> folds;
  uint64_t bytes = 0;
  for (const Contribution& each : contributions) {
    if (!each.counts || each.values == nullptr) continue;
    StagedRows& rows = each.values->rows();
    for (size_t index = 0; index < rows.size(); ++index) {
      ASSIGN_OR_RETURN(const RowBatch batch, rows.Take(index));
      const size_t expected = std::min(rows.bytes() / batch.shape().row_bytes(), 8 * batch.size());
      TableFold& fold =
          folds.try_emplace(batch.shape().table, workspace.device, batch.shape(), expected)
              .first->second;
      bytes -= fold.bytes();
      fold.Add(batch, static_cast<float>(each.weight / total_weight * each.scale));
      bytes += fold.bytes();
      const uint64_t covered = kUncountedRowBytes + folded.memory.bytes();
      if (bytes > covered && !folded.memory.TryGrow(bytes - covered)) {
        return ShortOfMemory("the rows of this round take more than ", FormatBytes(covered),
                             ", and no more is free; ", kRaiseMemoryLimit, ", or push fewer rows");
      }
    }
  }
  for (auto& [table, fold] : folds) {
    folded.tables.push_back(table);
    RETURN_IF_ERROR(fold.Finish(tensors[table], folded));
  }
  return folded;
}

std::vector<std::vector<RowBatch>> SplitByShard(std::vector<RowBatch> batches, size_t shards,
                                                Device& device) {
  std::vector<std::vector<RowBatch>> by_shard(shards);
  if (shards == 1) {
    by_shard.front() = std::move(batches);
    return by_shard;
  }
  for (RowBatch& each : batches) {
    const RowBatch batch = std::move(each);  // So that the rows are never all there twice.
    std::vector<uint32_t> counts(shards);
    for (const int64_t id : batch.ids()) ++counts[ShardOfRow(id, shards)];
    for (size_t shard = 0; shard < shards; ++shard) {
      RowBatch::Shape shape = batch.shape();
      shape.count = std::exchange(counts[shard], 0);
      by_shard[shard].emplace_back(device, shape);
    }
    for (size_t i = 0; i < batch.size(); ++i) {
      const size_t shard = ShardOfRow(batch.ids()[i], shards);
      by_shard[shard].back().CopyRow(counts[shard]++, batch, i);
    }
  }
  return by_shard;
}

}  // namespace stepwell::server
