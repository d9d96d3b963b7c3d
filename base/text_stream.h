#pragma once

#include <memory>
#include <streambuf>

namespace stepwell {

// The one place where bytes become text. It reads UTF-8, UTF-16 or UTF-32 as UTF-8, without any
// byte-order mark. What is already UTF-8 is not validated.
class TextStream final : public std::streambuf {
 public:
  // `bytes` must outlive it, and is read ahead of the text.
  explicit TextStream(std::streambuf& bytes);
  ~TextStream() override;

 private:
  class ByteSource;
  struct TextSink;
  struct Decoder;

  int_type underflow() override;

  const std::unique_ptr<Decoder> decoder_;
};

}  // namespace stepwell
