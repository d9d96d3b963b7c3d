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

// The bytes of one number, with no allocation.
class NumberBytes {
 public:
  explicit NumberBytes(uint64_t number) { boost::endian::store_big_u64(bytes_.data(), number); }

  rocksdb::Slice slice() const { return AsSlice(std::as_bytes(std::span(bytes_))); }

 private:
  std::array<unsigned char, sizeof(uint64_t)> bytes_{};
};

// `bytes` must point to eight of them.
inline uint64_t NumberAt(const char* bytes) {
  return boost::endian::load_big_u64(reinterpret_cast<const unsigned char*>(bytes));
}

inline void AppendNumber(std::string& out, uint64_t number) {
  out += NumberBytes(number).slice().ToStringView();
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
    return bytes.empty() ? 0 : NumberAt(bytes.data());
  }

  std::string_view rest() const { return rest_; }
  bool ok() const { return ok_; }

 private:
  std::string_view rest_;
  bool ok_ = true;
};

}  // namespace stepwell::storage
