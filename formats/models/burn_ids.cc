#include "formats/models/burn_ids.h"

#include <xxhash.h>

#include <algorithm>
#include <string_view>

namespace stepwell::storage {
namespace {

constexpr std::string_view kBase32 = "0123456789abcdefghijklmnopqrstuv";
constexpr size_t kIdDigits = 13;
constexpr size_t kShortIdDigits = 10;  // Burn 0.14 wrote only the low 6 bytes.

}  // namespace

// The digits run through the little-endian bytes, most significant bit first, with one bit to
// spare.
std::string SpellBurnId(uint64_t id) {
  uint64_t bits = __builtin_bswap64(id);
  std::string text;
  for (; text.size() < kIdDigits; bits <<= 5) text.push_back(kBase32[bits >> 59]);
  return text;
}

uint64_t BurnIdNumber(const std::string& id) {
  if ((id.size() != kIdDigits && id.size() != kShortIdDigits) ||
      id.find_first_not_of(kBase32) != std::string::npos) {
    return XXH3_64bits(id.data(), id.size());
  }
  uint64_t bits = 0;
  for (size_t index = 0; index < id.size(); ++index) {
    bits |= uint64_t{kBase32.find(id[index])} << 59 >> (5 * index);
  }
  return __builtin_bswap64(bits);
}

// Burn panics on an id that is neither of its own kinds.
std::string SpelledIdOf(const std::string& id, const std::string& name) {
  constexpr size_t kUuidLength = 36;
  if (id.size() == kUuidLength && id.find('.') == std::string::npos) return id;
  return SpellBurnId(BurnIdOf(id, name));
}

std::string WithDecimalId(const std::string& name) {
  const size_t dot = std::min(name.find('.'), name.size());
  return std::to_string(BurnIdNumber(name.substr(0, dot))) + name.substr(dot);
}

}  // namespace stepwell::storage
