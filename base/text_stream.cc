#include "base/text_stream.h"

#include <rapidjson/encodedstream.h>

#include <array>
#include <cstdint>
#include <string>

namespace stepwell {
namespace {

constexpr size_t kTextBlockBytes = 4096;
constexpr unsigned kReplacementCharacter = 0xfffd;

}  // namespace

// A streambuf, in the form of stream that RapidJSON reads.
class TextStream::ByteSource {
 public:
  using Ch = char;

  explicit ByteSource(std::streambuf& bytes) : bytes_(bytes) {
    block_.fill(' ');  // So that Peek4 serves for a shorter file too.
    Fill();
  }

  // Whether a byte has been asked for past the end.
  bool exhausted() const { return exhausted_; }

  const char* Peek4() const { return block_.data(); }
  char Take() {
    exhausted_ = exhausted_ || (next_ == size_ && !Fill());
    return exhausted_ ? '\0' : block_[next_++];
  }

 private:
  bool Fill() {
    next_ = 0;
    size_ = bytes_.sgetn(block_.data(), kTextBlockBytes);
    return size_ > 0;
  }

  std::streambuf& bytes_;
  std::array<char, kTextBlockBytes> block_{};
  size_t next_ = 0;
  size_t size_ = 0;
  bool exhausted_ = false;
};

// Likewise, for what it writes.
struct TextStream::TextSink {
  using Ch = char;

  void Put(char byte) { text.push_back(byte); }

  std::string text;
};

struct TextStream::Decoder {
  explicit Decoder(std::streambuf& source) : bytes(source), units(bytes) {}

  ByteSource bytes;
  rapidjson::AutoUTFInputStream<uint32_t, ByteSource> units;  // It reads one ahead.
  TextSink sink;
};

TextStream::TextStream(std::streambuf& bytes) : decoder_(std::make_unique<Decoder>(bytes)) {}

TextStream::~TextStream() = default;

TextStream::int_type TextStream::underflow() {
  using Transcoder = rapidjson::Transcoder<rapidjson::AutoUTF<uint32_t>, rapidjson::UTF8<>>;
  auto& [bytes, units, sink] = *decoder_;
  std::string& text = sink.text;
  text.clear();
  while (!bytes.exhausted() && text.size() < kTextBlockBytes) {
    if (units.GetType() == rapidjson::kUTF8) {  // Decoding a stray byte would swallow the next.
      sink.Put(static_cast<char>(units.Take()));
    } else if (!Transcoder::Transcode(units, sink)) {
      rapidjson::UTF8<>::Encode(sink, kReplacementCharacter);
    }
  }
  setg(text.data(), text.data(), text.data() + text.size());
  return text.empty() ? traits_type::eof() : traits_type::to_int_type(text.front());
}

}  // namespace stepwell
