// Flat float tensors that own their values, so that a test can write them in place.

#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "stepwell/tensors.h"

namespace stepwell::testing {

using Floats = std::vector<float>;
using Tensors = std::map<std::string, Floats>;

inline constexpr size_t kMiB = size_t{1} << 20;
inline constexpr size_t kFloatsPerMiB = kMiB / sizeof(float);

// Views of `tensors`, for Client::Open and for Model::Step.
std::vector<Tensor> AsParams(const Tensors& tensors);
std::vector<NamedValues> AsGradients(const Tensors& tensors);

Tensors Copy(const ParamViews& views);

// The shapes of `like`, with every element set to `value`.
Tensors Filled(const Tensors& like, float value);

// The shapes of `like`, with values whose magnitudes vary enough for the order of a sum to matter.
Tensors Noise(const Tensors& like, uint32_t seed);

// Whether every element is `value`.
bool IsAll(std::span<const float> values, float value);
bool IsAll(const Tensors& tensors, float value);

// A hash of the names and the bits.
size_t Fingerprint(const Tensors& tensors);

}  // namespace stepwell::testing
