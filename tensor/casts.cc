#include "tensor/casts.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "base/check.h"
#include "tensor/float16.h"
#include "tensor/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensor/casts.cc"
#include "hwy/cache_control.h"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace stepwell::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Each format converts one value or a vector of them. `Lane` is its type within a vector, and
// `Floats` the vector of float32 that is converted at once.
struct BF16 {
  using Lane = uint16_t;
  using Floats = hn::ScalableTag<float>;

  static uint16_t Encode(float value) { return FloatToBF16(value); }
  static float Decode(uint16_t bits) { return BF16ToFloat(bits); }

  // In integers, because some releases of Highway truncate.
  template <class D, class V>
  static auto Encode(D lanes, V values) {
    const hn::Rebind<uint32_t, D> words;
    const auto bits = hn::BitCast(words, values);
    const auto upper = hn::ShiftRight<16>(bits);
    const auto rounded =
        hn::ShiftRight<16>(bits + hn::Set(words, 0x7fff) + (upper & hn::Set(words, 1)));
    const auto is_nan = hn::RebindMask(words, hn::IsNaN(values));
    const auto narrow = hn::IfThenElse(is_nan, upper | hn::Set(words, 0x40), rounded);
    return hn::DemoteTo(lanes, hn::BitCast(hn::Rebind<int32_t, D>(), narrow));
  }

  template <class D, class V>
  static auto Decode(D floats, V bits) {
    return hn::BitCast(floats, hn::ShiftLeft<16>(hn::PromoteTo(hn::Rebind<uint32_t, D>(), bits)));
  }
};

struct F16 {
  using Lane = hwy::float16_t;
  using Floats = hn::ScalableTag<float>;

  static uint16_t Encode(float value) { return FloatToF16(value); }
  static float Decode(uint16_t bits) { return F16ToFloat(bits); }

  template <class D, class V>
  static auto Encode(D lanes, V values) {
    return hn::DemoteTo(lanes, values);
  }

  template <class D, class V>
  static auto Decode(D floats, V values) {
    return hn::PromoteTo(floats, values);
  }
};

struct F64 {
  using Lane = double;
  using Floats = hn::Rebind<float, hn::ScalableTag<double>>;

  static double Encode(float value) { return value; }
  static float Decode(double value) { return static_cast<float>(value); }

  template <class D, class V>
  static auto Encode(D lanes, V values) {
    return hn::PromoteTo(lanes, values);
  }

  template <class D, class V>
  static auto Decode(D floats, V values) {
    return hn::DemoteTo(floats, values);
  }
};

// Highway's scalar targets mishandle overflow and NaN when narrowing, so on those every value goes
// through the scalar loop that otherwise handles only the tail. The other targets convert in
// hardware.
constexpr bool kUseVectors = (HWY_TARGET & STEPWELL_SCALAR_TARGETS) == 0;

// Requests the element that a loop at index `i` will soon reach on each side. Always inlined,
// or GCC concludes that it has no effect and drops the call.
template <class Format>
HWY_INLINE void PrefetchAhead(std::span<const float> floats, const std::byte* bytes, size_t i) {
  constexpr size_t kDistance = 512;
  const size_t ahead = std::min(i + kDistance, floats.size() - 1);
  hwy::Prefetch(&floats[ahead]);
  hwy::Prefetch(bytes + ahead * sizeof(typename Format::Lane));
}

template <class Format>
void EncodeAs(std::span<const float> floats, std::byte* out) {
  constexpr size_t kWidth = sizeof(typename Format::Lane);
  size_t i = 0;
  if constexpr (kUseVectors) {
    const typename Format::Floats d;
    const hn::Rebind<typename Format::Lane, typename Format::Floats> lanes;
    const hn::Repartition<uint8_t, decltype(lanes)> octets;
    for (; i + hn::Lanes(d) <= floats.size(); i += hn::Lanes(d)) {
      PrefetchAhead<Format>(floats, out, i);
      const auto encoded = Format::Encode(lanes, hn::LoadU(d, &floats[i]));
      hn::StoreU(hn::BitCast(octets, encoded), octets,
                 reinterpret_cast<uint8_t*>(out) + i * kWidth);
    }
  }
  for (; i < floats.size(); ++i) {
    const auto encoded = Format::Encode(floats[i]);
    std::memcpy(out + i * kWidth, &encoded, kWidth);
  }
}

template <class Format>
void DecodeAs(const std::byte* bytes, std::span<float> out) {
  constexpr size_t kWidth = sizeof(typename Format::Lane);
  size_t i = 0;
  if constexpr (kUseVectors) {
    const typename Format::Floats d;
    const hn::Rebind<typename Format::Lane, typename Format::Floats> lanes;
    const hn::Repartition<uint8_t, decltype(lanes)> octets;
    for (; i + hn::Lanes(d) <= out.size(); i += hn::Lanes(d)) {
      PrefetchAhead<Format>(out, bytes, i);
      const auto encoded = hn::LoadU(octets, reinterpret_cast<const uint8_t*>(bytes) + i * kWidth);
      hn::StoreU(Format::Decode(d, hn::BitCast(lanes, encoded)), d, &out[i]);
    }
  }
  for (; i < out.size(); ++i) {
    decltype(Format::Encode(0.0F)) encoded = 0;
    std::memcpy(&encoded, bytes + i * kWidth, kWidth);
    out[i] = Format::Decode(encoded);
  }
}

void Encode(std::span<const float> floats, DType dtype, std::byte* out) {
  if (dtype == DType::kBF16) return EncodeAs<BF16>(floats, out);
  if (dtype == DType::kF16) return EncodeAs<F16>(floats, out);
  if (dtype == DType::kF64) return EncodeAs<F64>(floats, out);
  std::copy_n(std::as_bytes(floats).data(), floats.size_bytes(), out);
}

void Decode(const std::byte* bytes, DType dtype, std::span<float> out) {
  if (dtype == DType::kBF16) return DecodeAs<BF16>(bytes, out);
  if (dtype == DType::kF16) return DecodeAs<F16>(bytes, out);
  if (dtype == DType::kF64) return DecodeAs<F64>(bytes, out);
  std::copy_n(bytes, out.size_bytes(), std::as_writable_bytes(out).data());
}

}  // namespace
}  // namespace stepwell::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace stepwell {

HWY_EXPORT(Encode);
HWY_EXPORT(Decode);

void EncodeFloats(std::span<const float> floats, DType dtype, std::span<std::byte> out) {
  STEPWELL_CHECK(dtype != DType::kI64 && out.size() == floats.size() * ElementBytes(dtype));
  HWY_DYNAMIC_DISPATCH(Encode)(floats, dtype, out.data());
}

void DecodeFloats(std::span<const std::byte> bytes, DType dtype, std::span<float> out) {
  STEPWELL_CHECK(dtype != DType::kI64 && bytes.size() == out.size() * ElementBytes(dtype));
  HWY_DYNAMIC_DISPATCH(Decode)(bytes.data(), dtype, out);
}

}  // namespace stepwell
#endif  // HWY_ONCE
