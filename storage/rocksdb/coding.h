// The bytes of keys and rows. Numbers are 64 bits and big-endian, so that keys sort by them.

#pragma once

#include <rocksdb/slice.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace stepwell::storage {

inline rocksdb::Slice AsSlice(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

inline std::span<const std::byte> AsBytes(std::string_view text) {
  return std::as_bytes(std::span(text));
}

inline void AppendNumber(std::string& out, uint64_t number) {
  for (int shift = 56; shift >= 0; shift -= 8) out += static_cast<char>(number >> shift);
}

// `prefix`, then `numbers`.
template <typename... Numbers>
std::string Encode(std::string_view prefix, Numbers... numbers) {
  std::string out(prefix);
  (AppendNumber(out, numbers), ...);
  return out;
}

// The key that sorts right after `key`.
inline std::string Successor(const std::string& key) { return key + '\0'; }

// Takes fields off the front of some bytes. Past their end it yields zeros and empty views, so a
// caller need only check ok() once.
class Decoder {
 public:
  explicit Decoder(std::string_view bytes) : rest_(bytes) {}

  std::string_view Bytes(uint64_t size) {
    if (size > rest_.size()) ok_ = false;
    if (!ok_) return {};
    const std::string_view field = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return field;
  }

  uint64_t Number() {
    uint64_t number = 0;
    for (const char byte : Bytes(sizeof number)) {
      number = number << 8 | static_cast<unsigned char>(byte);
    }
    return number;
  }

  std::string_view rest() const { return rest_; }
  bool ok() const { return ok_; }

 private:
  std::string_view rest_;
  bool ok_ = true;
};

}  // namespace stepwell::storage
