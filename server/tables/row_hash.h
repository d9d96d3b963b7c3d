// What follows from a row's id alone. Stored models depend on every bit of it.

#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "stepwell/v1/tensor.pb.h"

namespace stepwell::server {

// The shard that holds the row. Any run or stride of ids is spread evenly.
size_t ShardOfRow(int64_t id, size_t shards);

// The values that a table's rows start with. Every CPU gives the same bits.
class RowInitializer {
 public:
  explicit RowInitializer(const v1::Tensor& table);

  void Fill(int64_t id, std::span<float> values) const;

 private:
  float std_;
  uint64_t key_;
};

}  // namespace stepwell::server
