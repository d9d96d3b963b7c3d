#pragma once

#include <rocksdb/slice.h>

#include <array>
#include <boost/endian/conversion.hpp>
#include <cstdint>
#include <span>

namespace stepwell::storage {

inline rocksdb::Slice AsSlice(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

inline std::span<const std::byte> AsBytes(const rocksdb::Slice& slice) {
  return std::as_bytes(std::span(slice.data(), slice.size()));
}

// A key in a table file: a store and a row's id, or a tensor and a chunk's index. The numbers are
// big-endian, so that keys sort by them.
class TableKey {
 public:
  TableKey(uint32_t group, uint64_t member) {
    boost::endian::store_big_u32(bytes_.data(), group);
    boost::endian::store_big_u64(&bytes_[sizeof(group)], member);
  }

  static uint64_t MemberOf(const rocksdb::Slice& key) {
    return boost::endian::load_big_u64(reinterpret_cast<const unsigned char*>(key.data()) + 4);
  }
  rocksdb::Slice slice() const { return AsSlice(std::as_bytes(std::span(bytes_))); }

 private:
  std::array<unsigned char, 12> bytes_{};
};

}  // namespace stepwell::storage
