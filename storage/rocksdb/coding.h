// The bytes of keys and rows. Numbers are 64 bits and big-endian, so that keys sort by them.

#pragma once

#include <rocksdb/slice.h>

#include <array>
#include <boost/endian/conversion.hpp>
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
  std::array<unsigned char, sizeof(number)> bytes{};
  boost::endian::store_big_u64(bytes.data(), number);
  out.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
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
    const std::string_view bytes = Bytes(sizeof(uint64_t));
    if (bytes.empty()) return 0;
    return boost::endian::load_big_u64(reinterpret_cast<const unsigned char*>(bytes.data()));
  }

  std::string_view rest() const { return rest_; }
  bool ok() const { return ok_; }

 private:
  std::string_view rest_;
  bool ok_ = true;
};

}  // namespace stepwell::storage
