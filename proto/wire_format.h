// The tags of protobuf's wire format, which its library has no public API for.

#pragma once

#include <cstdint>

namespace stepwell {

enum class WireType : uint8_t {
  kVarint = 0,
  kFixed64 = 1,
  kLengthDelimited = 2,
  kStartGroup = 3,
  kEndGroup = 4,
  kFixed32 = 5,
};

constexpr uint32_t MakeTag(uint32_t field_number, WireType type) {
  return field_number << 3 | static_cast<uint32_t>(type);
}

// A malformed tag gives a value that is none of the above.
constexpr WireType WireTypeOfTag(uint64_t tag) { return static_cast<WireType>(tag & 7); }
constexpr int FieldNumberOfTag(uint32_t tag) { return static_cast<int>(tag >> 3); }

}  // namespace stepwell
