#include "proto/parsed_size.h"

#include "google/protobuf/descriptor.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/wire_format_lite.h"

namespace stepwell {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::internal::WireFormatLite;
using google::protobuf::io::CodedInputStream;

constexpr uint64_t kMessageCost = 128;
constexpr uint64_t kStringCost = 48;
constexpr uint64_t kScalarCost = 16;

// Whether the parser will keep this value in `field`, and not in a list of unknown ones.
bool IsOwnValue(const FieldDescriptor& field, uint32_t tag) {
  return WireFormatLite::GetTagWireType(tag) ==
         WireFormatLite::WireTypeForFieldType(static_cast<WireFormatLite::FieldType>(field.type()));
}

// Stops at anything malformed or nested too deeply, as the parser will.
uint64_t Walk(const Descriptor& type, CodedInputStream& in) {
  uint64_t size = kMessageCost;
  for (uint32_t tag = in.ReadTag(); tag != 0; tag = in.ReadTag()) {
    const FieldDescriptor* field = type.FindFieldByNumber(WireFormatLite::GetTagFieldNumber(tag));
    if (WireFormatLite::GetTagWireType(tag) != WireFormatLite::WIRETYPE_LENGTH_DELIMITED) {
      const int start = in.CurrentPosition();
      if (!WireFormatLite::SkipField(&in, tag)) break;
      if (field == nullptr || field->is_repeated() || !IsOwnValue(*field, tag)) {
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
