#include "base/text_stream.h"

#include <gtest/gtest.h>

#include <iterator>
#include <sstream>
#include <string>

namespace stepwell {
namespace {

std::string Decoded(const std::string& saved) {
  std::stringbuf bytes(saved);
  TextStream text(bytes);
  return {std::istreambuf_iterator<char>(&text), {}};
}

std::string AsUtf16(const std::u16string& text, bool big_endian) {
  std::string bytes;
  for (const char16_t unit : text) {
    bytes += static_cast<char>(big_endian ? unit >> 8 : unit);
    bytes += static_cast<char>(big_endian ? unit : unit >> 8);
  }
  return bytes;
}

TEST(TextStream, GivesTheSameTextHoweverItWasSaved) {
  std::string text;
  std::u16string wide;
  for (int line = 0; line < 2000; ++line) {  // So that characters straddle its blocks.
    text += "a é€😀\r\n";
    wide += u"a é€😀\r\n.";
    text += '.';
  }
  EXPECT_EQ(Decoded(text), text);
  EXPECT_EQ(Decoded("\xef\xbb\xbf" + text), text);
  for (const bool big_endian : {false, true}) {
    EXPECT_EQ(Decoded(AsUtf16(wide, big_endian)), text);
    EXPECT_EQ(Decoded(AsUtf16(u"\ufeff" + wide, big_endian)), text);
  }
}

TEST(TextStream, ReadsTheShortestFiles) {
  EXPECT_EQ(Decoded(""), "");
  EXPECT_EQ(Decoded("a"), "a");
  EXPECT_EQ(Decoded("\xef\xbb\xbf"), "");
  EXPECT_EQ(Decoded("\xff\xfe"), "");
}

TEST(TextStream, KeepsTheLineAfterAStrayByte) { EXPECT_EQ(Decoded("caf\xe9\nb"), "caf\xe9\nb"); }

}  // namespace
}  // namespace stepwell
