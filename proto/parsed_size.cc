#include "proto/parsed_size.h"

#include "google/protobuf/descriptor.h"
#include "google/protobuf/io/coded_stream.h"
#include "proto/wire_format.h"

namespace stepwell {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::io::CodedInputStream;

constexpr uint64_t kMessageCost = 128;
constexpr uint64_t kStringCost = 48;
constexpr uint64_t kScalarCost = 16;

// How a single value of `field` is encoded. The parser keeps a value of any other wire type in the
// message's list of unknown fields.
WireType WireTypeOfField(const FieldDescriptor& field) {
  switch (field.type()) {
    case FieldDescriptor::TYPE_DOUBLE:
    case FieldDescriptor::TYPE_FIXED64:
    case FieldDescriptor::TYPE_SFIXED64:
      return WireType::kFixed64;
    case FieldDescriptor::TYPE_FLOAT:
    case FieldDescriptor::TYPE_FIXED32:
    case FieldDescriptor::TYPE_SFIXED32:
      return WireType::kFixed32;
    case FieldDescriptor::TYPE_STRING:
    case FieldDescriptor::TYPE_BYTES:
    case FieldDescriptor::TYPE_MESSAGE:
      return WireType::kLengthDelimited;
    default:
      return WireType::kVarint;
  }
}

// False if `type` is not that of a number, or if the number is cut short.
bool SkipNumber(WireType type, CodedInputStream& in) {
  if (uint64_t ignored = 0; type == WireType::kVarint) return in.ReadVarint64(&ignored);
  if (type == WireType::kFixed64) return in.Skip(sizeof(uint64_t));
  return type == WireType::kFixed32 && in.Skip(sizeof(uint32_t));
}

// Stops at anything malformed or nested too deeply, as the parser will.
uint64_t Walk(const Descriptor& type, CodedInputStream& in) {
  uint64_t size = kMessageCost;
  // None of our messages has a group, so the parser keeps all that is inside one as unknown.
  int open_groups = 0;
  for (uint32_t tag = in.ReadTag(); tag != 0; tag = in.ReadTag()) {
    const WireType wire_type = WireTypeOfTag(tag);
    if (wire_type == WireType::kStartGroup) {
      ++open_groups;
      size += kMessageCost;
      continue;
    }
    if (wire_type == WireType::kEndGroup) {
      if (--open_groups < 0) break;
      continue;
    }
    const FieldDescriptor* field =
        open_groups > 0 ? nullptr : type.FindFieldByNumber(FieldNumberOfTag(tag));
    if (wire_type != WireType::kLengthDelimited) {
      const int start = in.CurrentPosition();
      if (!SkipNumber(wire_type, in)) break;
      if (field == nullptr || field->is_repeated() || wire_type != WireTypeOfField(*field)) {
        size += kScalarCost * (in.CurrentPosition() - start);
      }
      continue;
    }
    int length = 0;
    if (!in.ReadVarintSizeAsInt(&length)) break;
    if (field != nullptr && field->message_type() != nullptr) {
      const CodedInputStream::Limit outer = in.PushLimit(length);
      if (in.IncrementRecursionDepth()) size += Walk(*field->message_type(), in);
      in.DecrementRecursionDepth();
      in.PopLimit(outer);
      continue;
    }
    const bool varints =
        field != nullptr && field->is_packable() && field->type() != FieldDescriptor::TYPE_FLOAT;
    size += kStringCost + static_cast<uint64_t>(length) * (varints ? sizeof(uint64_t) : 1);
    if (!in.Skip(length)) break;
  }
  return size;
}

}  // namespace

uint64_t EstimateParsedSize(const std::string& type_name, const std::string& bytes) {
  const Descriptor* type =
      google::protobuf::DescriptorPool::generated_pool()->FindMessageTypeByName(type_name);
  CodedInputStream in(reinterpret_cast<const uint8_t*>(bytes.data()),
                      static_cast<int>(bytes.size()));
  return type == nullptr ? bytes.size() : Walk(*type, in);
}

}  // namespace stepwell
