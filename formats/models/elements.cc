#include "formats/models/elements.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "storage/recorder.h"
#include "tensor/casts.h"

namespace stepwell::storage {
namespace {

constexpr ElementType Opaque(std::string_view name, size_t packed_bits = 0) {
  return {.name = name, .bytes = 1, .opaque = true, .packed_bits = packed_bits};
}

constexpr std::array kElementTypes = {ElementType{"F64", 8, DType::kF64},
                                      ElementType{"F32", 4, DType::kF32},
                                      ElementType{"F16", 2, DType::kF16},
                                      ElementType{"BF16", 2, DType::kBF16},
                                      ElementType{"I64", 8, {}, true},
                                      ElementType{"I32", 4, {}, true},
                                      ElementType{"I16", 2, {}, true},
                                      ElementType{"I8", 1, {}, true},
                                      ElementType{"U64", 8},
                                      ElementType{"U32", 4},
                                      ElementType{"U16", 2},
                                      ElementType{"U8", 1},
                                      ElementType{"BOOL", 1},
                                      Opaque("F8_E4M3"),
                                      Opaque("F8_E4M3FNUZ"),
                                      Opaque("F8_E5M2"),
                                      Opaque("F8_E5M2FNUZ"),
                                      Opaque("F8_E8M0"),
                                      Opaque("F6_E2M3", 6),
                                      Opaque("F6_E3M2", 6),
                                      Opaque("F4", 4)};

// The low bytes of `bits`, read as `type`. Like the formats, this assumes a little-endian machine.
int64_t Widen(uint64_t bits, const ElementType& type) {
  const size_t spare = 64 - 8 * type.bytes;
  return type.is_signed ? static_cast<int64_t>(bits << spare) >> spare
                        : static_cast<int64_t>(bits << spare >> spare);
}

}  // namespace

std::optional<ElementType> FindElementType(std::string_view name) {
  const std::string wanted(name == "Flex32" ? "F32" : name);
  const auto* const found = std::ranges::find_if(kElementTypes, [&](const ElementType& type) {
    return absl::EqualsIgnoreCase(std::string(type.name), wanted);
  });
  return found == kElementTypes.end() ? std::nullopt : std::optional(*found);
}

ElementType ElementTypeOf(DType dtype) {
  const auto* const found = std::ranges::find(kElementTypes, dtype, &ElementType::floating);
  return found == kElementTypes.end() ? ElementType{"I64", 8, {}, true} : *found;
}

absl::Status ConvertElements(std::span<const std::byte> in, const ElementType& from,
                             std::span<std::byte> out, const ElementType& to) {
  const size_t count = in.size() / from.bytes;
  if (from == to || (from.is_integer() && to.is_integer() && from.bytes == 8 && to.bytes == 8)) {
    std::copy_n(in.data(), in.size(), out.data());
  } else if (from.floating && to.floating) {
    std::vector<float> floats(count);
    DecodeFloats(in, *from.floating, floats);
    RETURN_IF_ERROR(CheckFits("it", floats, *to.floating));
    EncodeFloats(floats, *to.floating, out);
  } else if (!from.is_integer() || !to.is_integer()) {
    return InvalidArgument("it is of type ", std::string(from.name), ", which cannot be read as ",
                           std::string(to.name));
  } else {
    for (size_t i = 0; i < count; ++i) {
      uint64_t bits = 0;
      std::memcpy(&bits, &in[i * from.bytes], from.bytes);
      const int64_t value = Widen(bits, from);
      if (Widen(value, to) != value || (value < 0 && !(from.is_signed && to.is_signed))) {
        return NonFinite("it has a value that does not fit in ", std::string(to.name));
      }
      std::memcpy(&out[i * to.bytes], &value, to.bytes);
    }
  }
  return absl::OkStatus();
}

}  // namespace stepwell::storage
