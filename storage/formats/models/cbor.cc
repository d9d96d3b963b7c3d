// As much of CBOR as a burnpack uses. The JSON library's own parser recurses on nested strings of
// unknown length, with no event that could refuse them, so a small file could overflow the stack.

#include <optional>
#include <string_view>
#include <utility>

#include "base/errors.h"
#include "storage/formats/models/document.h"

namespace stepwell::storage {
namespace {

class CborParser {
 public:
  CborParser(std::string_view bytes, DocumentBuilder& builder) : rest_(bytes), builder_(builder) {}

  bool done() const { return rest_.empty(); }

  // The builder limits the depth.
  bool Value(bool is_key = false) {
    if (rest_.empty()) return Malformed();
    const auto head = static_cast<uint8_t>(Take(1)[0]);
    const int major = head >> 5;
    const int minor = head & 31;
    if (is_key && major != kText) return Malformed();
    if (minor == kUnknownLength && (major == kArray || major == kMap)) return Items(major, {});

    const size_t width = minor < 24 ? 0 : size_t{1} << (minor - 24);
    if (width > 8 || width > rest_.size()) return Malformed();
    uint64_t number = width == 0 ? minor : 0;
    for (const char byte : Take(width)) number = number << 8 | static_cast<uint8_t>(byte);

    if (major == kUnsigned) return builder_.number_unsigned(number);
    if (major == kNegative) return builder_.number_integer(static_cast<int64_t>(~number));
    if (major == kArray || major == kMap) return Items(major, number);
    if (major == kSimple) return builder_.null();  // Flags and floats, of which none is needed.
    if (major != kText || number > rest_.size()) return Malformed();
    std::string text(Take(number));
    return is_key ? builder_.key(text) : builder_.string(text);
  }

  bool Malformed() { return builder_.Fail(StateLost("its header is not well-formed CBOR")); }

 private:
  enum : uint8_t { kUnsigned = 0, kNegative = 1, kText = 3, kArray = 4, kMap = 5, kSimple = 7 };
  static constexpr int kUnknownLength = 31;

  bool Items(int major, std::optional<uint64_t> count) {
    if (!(major == kMap ? builder_.start_object(0) : builder_.start_array(0))) return false;
    for (uint64_t index = 0; count ? index < *count : !rest_.starts_with('\xff'); ++index) {
      if ((major == kMap && !Value(/*is_key=*/true)) || !Value()) return false;
    }
    if (!count) Take(1);
    return major == kMap ? builder_.end_object() : builder_.end_array();
  }

  std::string_view Take(size_t size) {
    return std::exchange(rest_, rest_.substr(size)).substr(0, size);
  }

  std::string_view rest_;
  DocumentBuilder& builder_;
};

}  // namespace

void ParseCbor(std::string_view bytes, DocumentBuilder& builder) {
  CborParser parser(bytes, builder);
  if (parser.Value() && !parser.done()) parser.Malformed();
}

}  // namespace stepwell::storage
