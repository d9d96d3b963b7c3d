// The types of the elements in files, which are more than a server holds.

#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string_view>

#include "absl/status/status.h"
#include "tensor/dtype.h"

namespace stepwell::storage {

struct ElementType {
  bool operator==(const ElementType& other) const { return name == other.name; }
  bool is_integer() const { return !floating && !opaque; }

  std::string_view name;  // As safetensors spells it: "F32", "BOOL".
  size_t bytes = 0;
  std::optional<DType> floating;  // Empty for integers, and for opaque types.
  bool is_signed = false;
  // It is a float of 8 bits or fewer, whose bytes are only ever copied.
  bool opaque = false;
  // The size of an element that is less than a byte. Such a type is read and written by the byte.
  size_t packed_bits = 0;
};

// Safetensors' name for pairs of float32, which elsewhere are a last dimension of 2.
inline constexpr const char* kComplexType = "C64";

// By its name in safetensors or in Burn.
std::optional<ElementType> FindElementType(std::string_view name);

ElementType ElementTypeOf(DType dtype);

// Converts floats to floats, or integers to integers. OutOfRange for a value that does not fit, and
// InvalidArgument for any other pair of types that differ. U64 and I64 keep their bits, as ids do.
absl::Status ConvertElements(std::span<const std::byte> in, const ElementType& from,
                             std::span<std::byte> out, const ElementType& to);

}  // namespace stepwell::storage
