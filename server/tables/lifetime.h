#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "proto/row_hash.h"
#include "server/tables/row_pages.h"
#include "stepwell/v1/tensor.pb.h"

namespace stepwell::server {

// Eviction tells rows of the same age apart by their bins.
inline constexpr uint32_t kBins = 256;
constexpr uint32_t BinOfRow(int64_t id) { return HashOfRow(id) % kBins; }

// Which rows of a table are live at one step. The others have expired or been evicted. That follows
// from the step that last touched a row, so no result depends on when its room is freed.
struct Lifetime {
  static Lifetime At(int64_t step, uint64_t expire_after, const v1::Table::Cutoff& cutoff) {
    return {std::max(cutoff.oldest(), OldestUnexpired(step, expire_after)), cutoff.first(),
            cutoff.end(), cutoff.bins()};
  }

  static int64_t OldestUnexpired(int64_t step, uint64_t expire_after) {
    if (expire_after == 0 || std::cmp_greater(expire_after, step)) return 0;
    return step - static_cast<int64_t>(expire_after) + 1;
  }

  bool Keeps(int64_t id, int64_t touched) const {
    return touched >= oldest && (touched >= end || (touched >= first && BinOfRow(id) >= bins));
  }
  bool Keeps(const Record& record) const { return Keeps(record.id, record.touched); }

  // The step to store for a row that is touched at step `touched`, so that the row is live. That is
  // a later step if the rows of its age and bin have already been evicted.
  int64_t Surviving(int64_t id, int64_t touched) const {
    return Keeps(id, touched) ? touched : std::max(oldest, end);
  }

  bool operator==(const Lifetime&) const = default;

  // As in v1::Table::Cutoff.
  int64_t oldest = 0;
  int64_t first = 0;
  int64_t end = 0;
  uint32_t bins = 0;
};

// In place of the step that a reader holds, if it holds none.
inline constexpr int64_t kNoStep = -1;

// What a reader lacks if it has a table's rows as they were at step `since`.
struct RowSelection {
  bool HasChanged(const Record& record) const {
    return now.Keeps(record) && record.changed > since;
  }
  bool HasLeft(const Record& record) const {
    return since != kNoStep && record.exists() && !now.Keeps(record) &&
           (record.changed > since || then.Keeps(record));
  }

  Lifetime now;
  int64_t since = kNoStep;
  Lifetime then;
};

}  // namespace stepwell::server
