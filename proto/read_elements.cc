#include "proto/read_elements.h"

#include <algorithm>
#include <array>

#include "tensor/casts.h"
#include "tensor/quantize.h"

namespace stepwell {

void ReadElements(Payload& data, DType dtype, std::span<std::byte> out) {
  if (dtype == DType::kF32 || dtype == DType::kI64) {
    data.Read(out);
    return;
  }
  // An element may straddle two pieces of the payload, so they are joined in a tile that fits in
  // L1.
  alignas(64) std::array<std::byte, 8192> tile;
  std::span floats(reinterpret_cast<float*>(out.data()), out.size() / sizeof(float));
  while (!floats.empty()) {
    const size_t count = std::min(floats.size(), tile.size() / ElementBytes(dtype));
    const std::span encoded(tile.data(), count * ElementBytes(dtype));
    data.Read(encoded);
    DecodeFloats(encoded, dtype, floats.first(count));
    floats = floats.subspan(count);
  }
}

void ReadQuantized(Payload& data, std::span<float> out) {
  constexpr size_t kTileElements = 32 * kQuantBlock;
  std::array<std::byte, QuantizedBytes(kTileElements)> tile;
  while (!out.empty()) {
    const size_t count = std::min(out.size(), kTileElements);
    const std::span encoded(tile.data(), QuantizedBytes(count));
    data.Read(encoded);
    Dequantize(encoded, out.first(count));
    out = out.subspan(count);
  }
}

}  // namespace stepwell
