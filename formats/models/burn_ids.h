// Burn's ids of parameters: 64 bits, which records spell in base 32. Very old records have UUIDs.

#pragma once

#include <cstdint>
#include <string>

namespace stepwell::storage {

// 1 is "0400000000000".
std::string SpellBurnId(uint64_t id);

// The number that `id` spells. Any other text, such as a UUID or a name, gets a hash of itself.
uint64_t BurnIdNumber(const std::string& id);

// The number of a tensor's id. A tensor that has no id gets a hash of its name.
inline uint64_t BurnIdOf(const std::string& id, const std::string& name) {
  return BurnIdNumber(id.empty() ? "/" + name : id);
}

// The same, as a record spells it.
std::string SpelledIdOf(const std::string& id, const std::string& name);

// The name of some optimizer state, "ID.PATH", with its id in decimal, as a burnpack has it.
std::string WithDecimalId(const std::string& name);

}  // namespace stepwell::storage
