// A streaming reader and writer of MessagePack. The libraries hold a whole binary value in memory,
// and here such a value is a tensor of up to 4 GiB.

#include <array>
#include <bit>
#include <limits>

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "formats/models/document.h"

namespace stepwell::storage {
namespace {

class MessagePackParser {
 public:
  MessagePackParser(ByteStream& stream, DocumentBuilder& builder)
      : stream_(stream), builder_(builder) {}

  // The builder limits the depth.
  bool Value(bool is_key = false) {
    uint64_t tag = 0;
    uint64_t number = 0;
    if (!Number(1, tag)) return false;
    if (tag >= 0xa0 && tag <= 0xbf) return Text(tag - 0xa0, is_key);
    if (tag >= 0xd9 && tag <= 0xdb)
      return Number(1 << (tag - 0xd9), number) && Text(number, is_key);
    if (is_key) return builder_.Fail(StateLost("it has a key that is not a string"));

    if (tag <= 0x7f || tag >= 0xe0) return builder_.number_integer(static_cast<int8_t>(tag));
    if (tag <= 0x9f) return Items(/*map=*/tag <= 0x8f, tag & 0xf);
    if (tag == 0xc0) return builder_.null();
    if (tag == 0xc2 || tag == 0xc3) return builder_.boolean(tag == 0xc3);
    if (tag >= 0xc4 && tag <= 0xc6)
      return Number(1 << (tag - 0xc4), number) && builder_.TakeBlob(number);
    if (tag == 0xca) {
      return Number(4, number) &&
             builder_.number_float(std::bit_cast<float>(static_cast<uint32_t>(number)), "");
    }
    if (tag == 0xcb)
      return Number(8, number) && builder_.number_float(std::bit_cast<double>(number), "");
    if (tag >= 0xcc && tag <= 0xcf) {
      return Number(1 << (tag - 0xcc), number) && builder_.number_unsigned(number);
    }
    if (tag >= 0xd0 && tag <= 0xd3) {
      const int spare = 64 - (8 << (tag - 0xd0));
      return Number(1 << (tag - 0xd0), number) &&
             builder_.number_integer(static_cast<int64_t>(number << spare) >> spare);
    }
    if (tag >= 0xdc) return Number(2 << (tag & 1), number) && Items(/*map=*/tag >= 0xde, number);
    return builder_.Fail(StateLost("it has a MessagePack value of type 0x", absl::Hex(tag)));
  }

 private:
  bool Number(size_t width, uint64_t& number) {
    std::array<std::byte, 8> storage{};
    const std::span<std::byte> bytes = std::span(storage).first(width);
    if (!builder_.Fail(stream_.Read(bytes))) return false;
    for (const std::byte byte : bytes) number = number << 8 | static_cast<uint8_t>(byte);
    return true;
  }

  bool Text(uint64_t size, bool is_key) {
    if (size > kMaxHeaderBytes)
      return builder_.Fail(StateLost("it has a string of ", FormatBytes(size)));
    std::string text(size, '\0');
    if (!builder_.Fail(stream_.Read(std::as_writable_bytes(std::span(text))))) return false;
    return is_key ? builder_.key(text) : builder_.string(text);
  }

  bool Items(bool map, uint64_t count) {
    if (!(map ? builder_.start_object(0) : builder_.start_array(0))) return false;
    for (uint64_t index = 0; index < count; ++index) {
      if ((map && !Value(/*is_key=*/true)) || !Value()) return false;
    }
    return map ? builder_.end_object() : builder_.end_array();
  }

  ByteStream& stream_;
  DocumentBuilder& builder_;
};

// A tag, and a length of 32 bits.
absl::Status WriteLongHead(uint8_t tag, uint64_t size, ByteSink& sink) {
  std::array<uint8_t, 5> head = {tag};
  for (size_t index = 1; index < head.size(); ++index) head.at(index) = size >> (32 - 8 * index);
  return sink.Write(std::as_bytes(std::span(head)));
}

}  // namespace

absl::StatusOr<Document> ParseMessagePack(ByteStream& stream) {
  DocumentBuilder builder(&stream);
  if (MessagePackParser(stream, builder).Value() && stream.sgetc() != EOF) {
    builder.Fail(StateLost("it has more bytes after its end"));
  }
  return builder.Finish();
}

absl::Status WriteMessagePack(const Json& tree, const std::vector<FileTensor>& tensors,
                              ByteSink& sink) {
  if (tree.is_binary()) {
    const FileTensor& tensor = tensors.at(tree.get_binary().subtype());
    if (tensor.bytes() > std::numeric_limits<uint32_t>::max()) {
      return InvalidArgument("tensor ", Quoted(tensor.name), " is over MessagePack's limit of ",
                             "4 GiB; use .bpk or .safetensors");
    }
    RETURN_IF_ERROR(WriteLongHead(0xc6, tensor.bytes(), sink));
    return tensor.WriteTo([&](std::span<const std::byte> piece) { return sink.Write(piece); });
  }
  if (!tree.is_structured())
    return sink.Write(std::as_bytes(std::span<const uint8_t>(Json::to_msgpack(tree))));

  if (tree.size() < 16) {
    const auto head = static_cast<char>((tree.is_object() ? 0x80 : 0x90) + tree.size());
    RETURN_IF_ERROR(sink.Write({&head, 1}));
  } else {
    RETURN_IF_ERROR(WriteLongHead(tree.is_object() ? 0xdf : 0xdd, tree.size(), sink));
  }
  for (const auto& [key, child] : tree.items()) {
    if (tree.is_object()) RETURN_IF_ERROR(WriteMessagePack(Json(key), tensors, sink));
    RETURN_IF_ERROR(WriteMessagePack(child, tensors, sink));
  }
  return absl::OkStatus();
}

}  // namespace stepwell::storage
