#include "proto/frame_codec.h"

#include <grpc/slice.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>

#include "base/errors.h"
#include "google/protobuf/io/coded_stream.h"
#include "proto/parsed_size.h"
#include "proto/wire_format.h"

namespace stepwell {
namespace {

using google::protobuf::io::CodedOutputStream;
using Owner = std::shared_ptr<const void>;

// Every frame has its `data` in field 15.
constexpr uint8_t kDataTag = MakeTag(15, WireType::kLengthDelimited);

// Enough for the largest model's list of tensors, with their optimizer state.
constexpr uint64_t kMaxParsedBytes = uint64_t{96} << 20;
constexpr size_t kLongestUnmeasuredHeader = 64 << 10;

// Below this, a copy is cheaper than keeping track of an owner.
constexpr size_t kLeastBorrowed = 2048;

// A slice on the heap. gRPC stores a very short one inline, where it would move with the Slice.
grpc::Slice NewSlice(size_t size) {
  return {grpc_slice_malloc_large(size), grpc::Slice::STEAL_REF};
}

uint8_t* MutableBegin(grpc::Slice& slice) { return const_cast<uint8_t*>(slice.begin()); }

// Consumes a varint, and appends its bytes to `copy`.
std::optional<uint64_t> ReadVarint(Payload& in, std::string& copy) {
  uint64_t value = 0;
  for (int shift = 0; shift < 64 && in.size() > 0; shift += 7) {
    const auto byte = static_cast<uint8_t>(in.ReadPiece(1).front());
    copy.push_back(static_cast<char>(byte));
    value |= uint64_t{byte & 0x7fU} << shift;
    if (byte < 0x80) return value;
  }
  return std::nullopt;
}

// Consumes what follows a field's tag, short of any body, and returns the length of that body.
std::optional<uint64_t> ReadBodyLength(uint64_t tag, Payload& in, std::string& copy) {
  switch (WireTypeOfTag(tag)) {
    case WireType::kVarint:
      return ReadVarint(in, copy) ? std::optional<uint64_t>(0) : std::nullopt;
    case WireType::kFixed64:
      return 8;
    case WireType::kLengthDelimited:
      return ReadVarint(in, copy);
    case WireType::kFixed32:
      return 4;
    default:
      return std::nullopt;
  }
}

// Sorts the fields of `message`: the data into `data`, and all the others into `header`.
bool Split(Payload& message, std::string& header, Payload& data) {
  while (message.size() > 0) {
    const size_t field_start = header.size();
    const std::optional<uint64_t> tag = ReadVarint(message, header);
    if (!tag) return false;
    const std::optional<uint64_t> length = ReadBodyLength(*tag, message, header);
    if (!length || *length > message.size()) return false;

    if (*tag == kDataTag) {
      header.resize(field_start);
      data.Clear();  // As in protobuf, the last occurrence counts.
      while (data.size() < *length) data.Append(message.ReadPiece(*length - data.size()));
    } else {
      header.resize(header.size() + *length);
      message.Read(std::as_writable_bytes(std::span(header).last(*length)));
    }
  }
  return true;
}

}  // namespace

void FrameEncoder::Borrow(std::span<const std::byte> bytes, Owner owner) {
  if (bytes.size() < kLeastBorrowed) {
    std::copy(bytes.begin(), bytes.end(), Extend(bytes.size()).begin());
    return;
  }
  slices_.emplace_back(
      const_cast<std::byte*>(bytes.data()), bytes.size(),
      [](void* held) { const std::unique_ptr<Owner> dropped(static_cast<Owner*>(held)); },
      std::make_unique<Owner>(std::move(owner)).release());
  size_ += bytes.size();
}

std::span<std::byte> FrameEncoder::Extend(size_t size) {
  if (size == 0) return {};
  size_ += size;
  return {reinterpret_cast<std::byte*>(MutableBegin(slices_.emplace_back(NewSlice(size)))), size};
}

grpc::ByteBuffer FrameEncoder::Finish(const google::protobuf::MessageLite& header) {
  slices_.front() = NewSlice(header.ByteSizeLong() + 1 + CodedOutputStream::VarintSize64(size_));
  uint8_t* out = header.SerializeWithCachedSizesToArray(MutableBegin(slices_.front()));
  *out = kDataTag;
  static_cast<void>(CodedOutputStream::WriteVarint64ToArray(size_, out + 1));

  grpc::ByteBuffer frame(slices_.data(), slices_.size());
  slices_.resize(1);
  size_ = 0;
  return frame;
}

absl::Status FrameDecoder::Decode(const grpc::ByteBuffer& frame,
                                  google::protobuf::MessageLite& header) {
  header_bytes_.clear();
  rest_.Clear();
  payload_.Clear();
  const auto invalid = [&] {
    return InvalidArgument("a message is not a valid ", header.GetTypeName());
  };
  if (!frame.Dump(&slices_).ok()) return invalid();
  for (const grpc::Slice& slice : slices_) {
    rest_.Append(std::as_bytes(std::span(slice.begin(), slice.size())));
  }
  if (!Split(rest_, header_bytes_, payload_)) return invalid();
  if (header_bytes_.size() > kLongestUnmeasuredHeader &&
      EstimateParsedSize(std::string(header.GetTypeName()), header_bytes_) > kMaxParsedBytes) {
    return InvalidArgument("a ", header.GetTypeName(), " lists too many tensors, slices or groups");
  }
  return header.ParseFromString(header_bytes_) ? absl::OkStatus() : invalid();
}

}  // namespace stepwell
