#include "formats/tfrecord.h"

#include <bit>
#include <boost/crc.hpp>
#include <cstring>

#include "base/errors.h"

namespace stepwell::formats {
namespace {

static_assert(std::endian::native == std::endian::little);

template <typename Integer>
void AppendInteger(Integer value, std::string& out) {
  out.append(reinterpret_cast<const char*>(&value), sizeof(value));
}

template <typename Integer>
Integer IntegerAt(std::string_view bytes, size_t offset) {
  Integer value = 0;
  std::memcpy(&value, bytes.data() + offset, sizeof(value));
  return value;
}

bool ReadExactly(std::istream& in, size_t count, std::string& out) {
  out.resize(count);
  return static_cast<bool>(in.read(out.data(), static_cast<std::streamsize>(count)));
}

}  // namespace

uint32_t MaskedCrc32c(std::string_view bytes) {
  boost::crc_optimal<32, 0x1edc6f41, 0xffffffff, 0xffffffff, true, true> crc;
  crc.process_bytes(bytes.data(), bytes.size());
  return std::rotr(static_cast<uint32_t>(crc.checksum()), 15) + 0xa282ead8;
}

void AppendTfRecord(std::string_view payload, std::string& out) {
  const size_t start = out.size();
  AppendInteger<uint64_t>(payload.size(), out);
  AppendInteger(MaskedCrc32c(std::string_view(out).substr(start)), out);
  out += payload;
  AppendInteger(MaskedCrc32c(payload), out);
}

bool StartsWithTfRecord(std::string_view bytes) {
  return bytes.size() >= kTfRecordHeaderBytes &&
         IntegerAt<uint32_t>(bytes, sizeof(uint64_t)) ==
             MaskedCrc32c(bytes.substr(0, sizeof(uint64_t)));
}

absl::StatusOr<bool> ReadTfRecord(std::istream& in, size_t most_bytes, std::string& payload) {
  const auto cut_off = [] { return absl::OutOfRangeError("the file ends inside it"); };
  if (in.peek() == std::istream::traits_type::eof()) return false;
  if (!ReadExactly(in, kTfRecordHeaderBytes, payload)) return cut_off();
  if (!StartsWithTfRecord(payload)) return StateLost("its length fails its checksum");
  const auto length = IntegerAt<uint64_t>(payload, 0);
  if (length > most_bytes) return StateLost("it has ", length, " bytes, which is too many");
  if (!ReadExactly(in, length + sizeof(uint32_t), payload)) return cut_off();
  const auto checksum = IntegerAt<uint32_t>(payload, length);
  payload.resize(length);
  if (checksum != MaskedCrc32c(payload)) return StateLost("its data fail their checksum");
  return true;
}

}  // namespace stepwell::formats
