#include "tests/e2e/tensors.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <functional>
#include <random>
#include <string_view>

namespace stepwell::testing {

std::vector<Tensor> AsParams(const Tensors& tensors) {
  std::vector<Tensor> params;
  params.reserve(tensors.size());
  for (const auto& [name, values] : tensors) params.push_back({name, {values.size()}, values});
  return params;
}

std::vector<NamedValues> AsGradients(const Tensors& tensors) {
  std::vector<NamedValues> gradients;
  gradients.reserve(tensors.size());
  for (const auto& [name, values] : tensors) gradients.push_back({name, values});
  return gradients;
}

Tensors Copy(const ParamViews& views) {
  Tensors tensors;
  for (const auto& [name, view] : views)
    tensors[name].assign(view.data(), view.data() + view.size());
  return tensors;
}

Tensors Filled(const Tensors& like, float value) {
  Tensors tensors;
  for (const auto& [name, values] : like) tensors[name].assign(values.size(), value);
  return tensors;
}

Tensors Noise(const Tensors& like, uint32_t seed) {
  constexpr uint32_t kSignAndMantissa = 0x807fffff;
  constexpr uint32_t kLowExponentBits = 0x03800000;
  constexpr uint32_t kSmallest = 0x3c000000;  // 2^-7, so magnitudes run from there up to 2.
  std::mt19937 random(seed);
  Tensors tensors = like;
  for (auto& [name, values] : tensors) {
    for (float& value : values) {
      const auto bits = static_cast<uint32_t>(random());
      value = std::bit_cast<float>((bits & (kSignAndMantissa | kLowExponentBits)) | kSmallest);
    }
  }
  return tensors;
}

bool IsAll(std::span<const float> values, float value) {
  if (values.empty()) return true;
  // Compares each element with the next at memcmp's speed, since tests are built unoptimized.
  const std::span<const std::byte> bytes = std::as_bytes(values);
  return values[0] == value &&
         std::memcmp(bytes.data(), bytes.data() + sizeof(float), bytes.size() - sizeof(float)) == 0;
}

bool IsAll(const Tensors& tensors, float value) {
  return !tensors.empty() && std::all_of(tensors.begin(), tensors.end(), [&](const auto& tensor) {
    return IsAll(tensor.second, value);
  });
}

size_t Fingerprint(const Tensors& tensors) {
  const std::hash<std::string_view> hash;
  size_t fingerprint = 0;
  for (const auto& [name, values] : tensors) {
    const std::string_view bits(reinterpret_cast<const char*>(values.data()),
                                values.size() * sizeof(float));
    fingerprint = (fingerprint * 31 + hash(name)) * 31 + hash(bits);
  }
  return fingerprint;
}

}  // namespace stepwell::testing
