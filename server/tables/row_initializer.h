#pragma once

#include <cstdint>
#include <span>

#include "stepwell/v1/tensor.pb.h"

namespace stepwell::server {

// The values that a table's rows start with. Every CPU gives the same bits, on which stored models
// depend.
class RowInitializer {
 public:
  explicit RowInitializer(const v1::Tensor& table);

  void Fill(int64_t id, std::span<float> values) const;

  // Random bits that follow from the table's name and seed, a row, and a step.
  uint64_t Noise(int64_t id, int64_t step) const;

 private:
  float std_;
  uint64_t key_;
};

}  // namespace stepwell::server
