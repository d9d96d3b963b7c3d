#include "server/partition/fold_rows.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "base/copy.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "proto/row_hash.h"
#include "proto/tensors.h"
#include "server/optim/gradient_kernels.h"
#include "server/partition/limits.h"
#include "server/tables/bag_batch.h"
#include "server/tables/shortages.h"

namespace stepwell::server {
namespace {

// Batches are folded this much at a time, since they may have to come from a scratch file.
constexpr uint64_t kWaveBytes = uint64_t{4} << 20;
// A table with more ids than this is split among threads.
constexpr size_t kIdsWorthAThread = 65536;
constexpr size_t kLookAhead = 12;

// A batch of either kind, on its way into a fold. Rows are bags of one id each.
struct Gradients {
  static absl::StatusOr<Gradients> Parse(const BufferRef& buffer, float share) {
    if (BagBatch::IsIn(*buffer)) {
      ASSIGN_OR_RETURN(const BagBatch bags, BagBatch::Parse(buffer));
      return Gradients{buffer,      share,          bags.shape().bags, bags.ids(),
                       bags.ends(), bags.weights(), bags.floats()};
    }
    ASSIGN_OR_RETURN(const RowBatch rows, RowBatch::Parse(buffer));
    return Gradients{buffer, share, rows.shape(), rows.ids(), {}, {}, rows.floats()};
  }

  BufferRef buffer;
  float share;
  RowBatch::Shape shape;
  std::span<const int64_t> ids;
  std::span<const uint32_t> ends;
  std::span<const float> weights;
  std::span<const float> floats;
};

// The sums for one table's ids, or for those of them that fall to one of several `parts`.
class PartFold {
 public:
  PartFold(Device& device, const RowBatch::Shape& shape, uint32_t part, uint32_t parts,
           size_t expected_ids)
      : part_(part), parts_(parts), writer_(device, shape), weighted_(shape.width) {
    sums_.reserve(expected_ids);
  }

  void Add(const Gradients& batch) {
    // Finding every sum first lets the second pass fetch them ahead.
    terms_.clear();
    uint32_t bag = 0;
    for (uint32_t place = 0; place < batch.ids.size(); ++place) {
      if (place + kLookAhead < batch.ids.size()) sums_.prefetch(batch.ids[place + kLookAhead]);
      const int64_t id = batch.ids[place];
      while (!batch.ends.empty() && place == batch.ends[bag]) ++bag;
      if (parts_ > 1 && (HashOfRow(id) & 0xffff) * parts_ >> 16 != part_) continue;
      const auto [sum, first] = sums_.try_emplace(id);
      if (first) sum->second = writer_.Append(id).data();
      terms_.push_back({sum->second, batch.ends.empty() ? place : bag,
                        batch.weights.empty() ? 1 : batch.weights[place], first});
    }
    const size_t width = weighted_.size();
    for (size_t i = 0; i < terms_.size(); ++i) {
      for (size_t at = 0; i + kLookAhead < terms_.size() && at < std::min<size_t>(width, 64);
           at += 16) {
        __builtin_prefetch(terms_[i + kLookAhead].sum + at, 1);
      }
      const Term& term = terms_[i];
      std::span<const float> gradient = batch.floats.subspan(term.bag * width, width);
      if (term.weight != 1) {
        CopyBlock(gradient, weighted_.data());
        optim::Scale(weighted_, term.weight);
        gradient = weighted_;
      }
      if (term.first) {
        CopyBlock(gradient, term.sum);
        if (batch.share != 1) optim::Scale({term.sum, width}, batch.share);
      } else {
        optim::AddScaled({term.sum, width}, gradient, batch.share);
      }
    }
  }

  uint64_t bytes() const { return writer_.bytes(); }

  void Finish() {
    writer_.Finish(batches);
    std::vector<double> sums;
    for (const RowBatch& batch : batches) {
      sums.resize(batch.size());
      optim::SumsOfSquares(batch.floats(), sums);
      for (size_t row = 0; row < sums.size(); ++row) {
        // Unlike a mean, a sum can be larger than any of its terms.
        const auto too_large = [](float value) { return !std::isfinite(value * value); };
        overflows |= !(sums[row] <= std::numeric_limits<float>::max()) &&
                     std::ranges::any_of(batch.row(row), too_large);
        if (overflows) return;
        sum_of_squares.Add(sums[row]);
      }
    }
  }

  // From Finish.
  std::vector<RowBatch> batches;
  ExactSum sum_of_squares;
  bool overflows = false;

 private:
  struct Term {
    float* sum;
    uint32_t bag;
    float weight;
    bool first;
  };

  uint32_t part_;
  uint32_t parts_;
  RowBatchWriter writer_;
  absl::flat_hash_map<int64_t, float*> sums_;
  std::vector<Term> terms_;
  std::vector<float> weighted_;
};

// Folds the batches of a round as they are added, each table and part on a thread of its own.
class RowFold {
 public:
  // `ids` is about how many are to come, by table.
  RowFold(const TensorList& tensors, Workspace& workspace, std::map<uint32_t, size_t> ids,
          bool keeps_pushed)
      : tensors_(tensors),
        workspace_(workspace),
        ids_(std::move(ids)),
        keeps_pushed_(keeps_pushed) {}

  absl::Status Add(const BufferRef& buffer, float share) {
    ASSIGN_OR_RETURN(Gradients batch, Gradients::Parse(buffer, share));
    const uint32_t table = batch.shape.table;
    if (table < tensors_.size() && tensors_[table].removed()) return absl::OkStatus();
    if (!std::ranges::binary_search(tensors_.tables(), table) ||
        batch.shape.width != DimOf(tensors_[table])) {
      return StateLost("a batch of gradients fits no table of the model");
    }
    if (keeps_pushed_) {
      folded_.pushed.push_back(buffer);
      folded_.shares.push_back(share);
      pushed_bytes_ += buffer->size();
    }
    wave_bytes_ += buffer->size();
    wave_[table].push_back(std::move(batch));
    return wave_bytes_ < kWaveBytes ? absl::OkStatus() : FoldWave();
  }

  absl::StatusOr<FoldedRows> Finish() {
    RETURN_IF_ERROR(FoldWave());
    std::vector<PartFold*> all;
    for (auto& [table, parts] : folds_) {
      for (PartFold& part : parts) all.push_back(&part);
    }
    workspace_.pool.ForEach(all.size(), folded_bytes_ / sizeof(float),
                            [&](size_t index) { all[index]->Finish(); });
    uint64_t bytes = 0;
    for (auto& [table, parts] : folds_) {
      for (const PartFold& part : parts) {
        if (part.overflows) {
          return NonFinite("the gradients of a row of ", Describe(tensors_[table]), " add up to a ",
                           "value whose square overflows float32; lower the learning rate or the ",
                           "loss scale");
        }
        folded_.sums_of_squares[table].Add(part.sum_of_squares);
        for (const RowBatch& batch : part.batches)
          bytes += folded_.batches.emplace_back(batch).buffer()->size();
      }
    }
    if (pushed_bytes_ > bytes / 4 * 3) {
      folded_.pushed.clear();
      folded_.shares.clear();
    }
    return std::move(folded_);
  }

 private:
  std::vector<PartFold>& FoldsOf(uint32_t table) {
    std::vector<PartFold>& folds = folds_[table];
    const size_t parts = std::min(workspace_.pool.threads(), 1 + ids_[table] / kIdsWorthAThread);
    const RowBatch::Shape shape{table, v1::Rows::FORM_VALUES, DimOf(tensors_[table])};
    while (folds.size() < parts) {
      // Most of a large push's ids may well be repeats.
      folds.emplace_back(workspace_.device, shape, folds.size(), parts,
                         std::min(ids_[table] / parts, kIdsWorthAThread / 2));
    }
    return folds;
  }

  absl::Status FoldWave() {
    std::vector<std::pair<PartFold*, const std::vector<Gradients>*>> tasks;
    uint64_t elements = 0;
    for (const auto& [table, batches] : wave_) {
      for (PartFold& part : FoldsOf(table)) {
        tasks.emplace_back(&part, &batches);
        folded_bytes_ -= part.bytes();
      }
      for (const Gradients& batch : batches) elements += batch.ids.size() * batch.shape.width;
    }
    workspace_.pool.ForEach(tasks.size(), elements, [&](size_t index) {
      for (const Gradients& batch : *tasks[index].second) tasks[index].first->Add(batch);
    });
    for (const auto& [part, batches] : tasks) folded_bytes_ += part->bytes();
    wave_.clear();
    wave_bytes_ = 0;

    const uint64_t bytes = folded_bytes_ + pushed_bytes_;
    const uint64_t covered = kUncountedRowBytes + folded_.memory.bytes();
    if (bytes <= covered || folded_.memory.TryGrow(bytes - covered)) return absl::OkStatus();
    return ShortOfMemory("the rows of this round take more than ", FormatBytes(covered),
                         ", and no more is free; ", kRaiseMemoryLimit, ", or push fewer rows");
  }

  const TensorList& tensors_;
  Workspace& workspace_;
  std::map<uint32_t, size_t> ids_;
  const bool keeps_pushed_;
  FoldedRows folded_{.memory = MemoryBudget::Reservation(workspace_.budget)};
  std::map<uint32_t, std::vector<PartFold>> folds_;
  std::map<uint32_t, std::vector<Gradients>> wave_;
  uint64_t wave_bytes_ = 0;
  uint64_t folded_bytes_ = 0;
  uint64_t pushed_bytes_ = 0;
};

bool HasGradients(const Contribution& each) { return each.counts && each.values != nullptr; }

}  // namespace

std::vector<uint32_t> TablesOf(const TensorList& tensors,
                               std::span<const Contribution> contributions) {
  std::set<uint32_t> tables;
  for (const Contribution& each : contributions) {
    if (!HasGradients(each)) continue;
    for (const StagedRows::Batch& batch : each.values->rows().batches()) {
      if (std::ranges::binary_search(tensors.tables(), batch.table)) tables.insert(batch.table);
    }
  }
  return {tables.begin(), tables.end()};
}

absl::StatusOr<FoldedRows> FoldRows(const TensorList& tensors,
                                    std::span<const Contribution> contributions,
                                    Workspace& workspace) {
  double total_weight = 0;
  std::map<uint32_t, size_t> ids;
  bool pooled = false;
  for (const Contribution& each : contributions) {
    total_weight += each.counts ? each.weight : 0;
    if (!HasGradients(each)) continue;
    for (const StagedRows::Batch& batch : each.values->rows().batches()) {
      if (batch.forward_to == 0) ids[batch.table] += batch.ids;
      pooled |= batch.pooled;
    }
  }
  if (ids.empty()) return FoldedRows();

  RowFold fold(tensors, workspace, std::move(ids), pooled);
  for (const Contribution& each : contributions) {
    if (!HasGradients(each)) continue;
    StagedRows& rows = each.values->rows();
    for (size_t index = 0; index < rows.size(); ++index) {
      if (rows.batches()[index].forward_to != 0) continue;
      ASSIGN_OR_RETURN(const BufferRef batch, rows.Take(index));
      RETURN_IF_ERROR(fold.Add(batch, static_cast<float>(each.weight / total_weight * each.scale)));
    }
  }
  return fold.Finish();
}

absl::StatusOr<FoldedRows> FoldRows(const TensorList& tensors, std::span<const BufferRef> pushed,
                                    std::span<const float> shares, Workspace& workspace) {
  if (pushed.size() != shares.size()) return StateLost("a step lacks the shares of its rows");
  RowFold fold(tensors, workspace, {}, /*keeps_pushed=*/false);
  for (size_t index = 0; index < pushed.size(); ++index) {
    RETURN_IF_ERROR(fold.Add(pushed[index], shares[index]));
  }
  return fold.Finish();
}

}  // namespace stepwell::server
