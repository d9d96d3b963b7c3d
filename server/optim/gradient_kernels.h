// What happens to gradients before an optimizer sees them. Every SIMD target gives the same bits.

#pragma once

#include <span>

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

}  // namespace stepwell::optim
