// What happens to gradients before an optimizer sees them. Every SIMD target gives the same bits.

#pragma once

#include <cstdint>
#include <span>

#include "tensor/dtype.h"

namespace stepwell::optim {

// values[i] *= factor
void Scale(std::span<float> values, float factor);

// sum[i] += factor * values[i], with the product rounded first. The spans are equally long.
void AddScaled(std::span<float> sum, std::span<const float> values, float factor);

// Limits every value to [-limit, limit].
void Clamp(std::span<float> values, float limit);

// The sum of the squares in double, added in an order that depends on the length alone. It is
// finite exactly when every value is.
double SumOfSquares(std::span<const float> values);

// The same for each row of `values`, of which there are as many as `sums`. The order of addition
// differs, and suits short rows.
void SumsOfSquares(std::span<const float> values, std::span<double> sums);

// Moves each value to one of its two neighbours in `dtype`, which is kF16 or kBF16, so that the
// expected result is the value itself. The choices follow from `noise`. Returns false if a value
// has left the type's range.
bool RoundStochastically(std::span<float> values, DType dtype, uint32_t noise);

}  // namespace stepwell::optim
