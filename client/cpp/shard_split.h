#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "client/cpp/row_frames.h"
#include "proto/row_hash.h"

namespace stepwell {
inline namespace client {

// The rows of some tables, divided among the shards that own them. No row is copied, so `tables`'
// rows must outlive it.
class ShardSplit {
 public:
  ShardSplit(std::span<const RowSpan> tables, size_t shards)
      : places_(tables.size() * shards), parts_(shards) {
    for (size_t table = 0; table < tables.size(); ++table) {
      const std::span<const int64_t> ids = tables[table].ids;
      const auto places = std::span(places_).subspan(table * shards, shards);
      for (size_t at = 0; at < ids.size(); ++at) places[ShardOfRow(ids[at], shards)].push_back(at);
      for (size_t shard = 0; shard < shards; ++shard) {
        parts_[shard].emplace_back(tables[table]).picks = places[shard];
      }
    }
  }
  ShardSplit(const ShardSplit&) = delete;
  ShardSplit& operator=(const ShardSplit&) = delete;

  // Every one of the tables, with that shard's rows picked.
  std::span<const RowSpan> of(size_t shard) const { return parts_[shard]; }

 private:
  std::vector<std::vector<size_t>> places_;
  std::vector<std::vector<RowSpan>> parts_;
};

}  // namespace client
}  // namespace stepwell
